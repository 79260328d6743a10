"""Shuffled batches, any of which can be made again from its number."""

import math
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from patchwash.data.digest import digest
from patchwash.data.labelled import LabelledImages
from patchwash.train import team

_MOST_BYTES_HELD = 1 << 30
_SAMPLE = 64


class Batches:
    """This process's share of each batch.

    Small data is held on `device`, as one tensor. Large or augmented data is read as needed.
    """

    def __init__(
        self, data: LabelledImages, batch_size: int, seed: int, device: torch.device
    ) -> None:
        self._data, self._seed, self._device = data, seed, device
        self._labels = torch.tensor(data.labels)
        self.per_epoch = math.ceil(len(data) / batch_size)
        if batch_size == 2:  # an odd image joins a pair
            self.per_epoch = max(1, len(data) // 2)
        team.share(len(data) // self.per_epoch)  # refuses the smallest batch now, not in mid-run
        sample, again = (data.stack(range(min(len(data), _SAMPLE))) for _ in range(2))
        steady = torch.equal(sample, again)
        self._holds = steady and sample[0].nbytes * len(data) <= _MOST_BYTES_HELD
        #: Augmentation draws from the global generators, so it cannot run beside a step.
        self.may_be_read_ahead = steady and not self._holds
        self.fingerprint = digest(data.names, data.labels, sample if steady else sample.shape)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        epoch, number = divmod(step, self.per_epoch)
        rows = _shuffled(len(self._data), self.per_epoch, self._seed, epoch)[number]
        rows = rows[team.share(len(rows))]
        images = self._held[rows] if self._holds else self._data.stack(rows.tolist())
        return images, self._labels[rows]

    @cached_property
    def _held(self) -> Tensor:
        return self._data.stack(range(len(self._data))).to(self._device)


@lru_cache(2)
def _shuffled(count: int, parts: int, seed: int, epoch: int) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(hash((seed, epoch, 0)))
    # Equal parts, since a last batch of one image would break BatchNorm.
    return torch.randperm(count, generator=generator).tensor_split(parts)
