"""Shuffled batches, any of which can be made again from its number."""

import math
from functools import cached_property

import torch
from torch import Tensor

from patchwash.data.digest import digest
from patchwash.data.labelled import LabelledImages

_MOST_BYTES_HELD = 1 << 30
_SAMPLE = 64


class Batches:
    """Small data is held as one tensor. Large or randomly augmented data is read as needed."""

    def __init__(self, data: LabelledImages, batch_size: int, seed: int) -> None:
        self._data, self._seed = data, seed
        self._labels = torch.tensor(data.labels)
        self.per_epoch = math.ceil(len(data) / batch_size)
        if batch_size == 2:  # an odd image joins a pair
            self.per_epoch = max(1, len(data) // 2)
        sample, again = (data.stack(range(min(len(data), _SAMPLE))) for _ in range(2))
        steady = torch.equal(sample, again)
        self._holds = steady and sample[0].nbytes * len(data) <= _MOST_BYTES_HELD
        self.fingerprint = digest(data.names, data.labels, sample if steady else sample.shape)
        self._shuffled: dict[int, tuple[Tensor, ...]] = {}

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        epoch, number = divmod(step, self.per_epoch)
        if epoch not in self._shuffled:
            generator = torch.Generator().manual_seed(hash((self._seed, epoch, 0)))
            order = torch.randperm(len(self._data), generator=generator)
            # Equal parts, since a last batch of one image would break BatchNorm.
            self._shuffled = {epoch: order.tensor_split(self.per_epoch)}
        rows = self._shuffled[epoch][number]
        images = self._held[rows] if self._holds else self._data.stack(rows.tolist())
        return images, self._labels[rows]

    @cached_property
    def _held(self) -> Tensor:
        return self._data.stack(range(len(self._data)))
