"""Batches of the locator's scenes, made by other processes where a GPU would wait for them."""

import random
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from patchwash.cluster.crew import count_cores
from patchwash.train.scenes import Scenes

#: Side, and scenes for 20 at 128 px. The network's padding falls differently on sides that 32 does
#: not divide.
_BATCHES = ((64, 48), (91, 36), (115, 24), (128, 20), (139, 17), (150, 15), (171, 12), (224, 7))
_ECHO_DELAY = 24
_MOST_WORKERS = 12


def scene_batches(
    scenes: Scenes, batch_size: int, seed: str, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Images and masks, without end. Making them costs as much as a step, so each comes twice."""
    on_gpu = device.type == "cuda"
    loader = DataLoader(
        _Batches(scenes, batch_size),
        batch_size=None,
        sampler=((f"{seed} {number}", dict(scenes.hard)) for number in count()),
        num_workers=min(_MOST_WORKERS, count_cores() - 1) if on_gpu else 0,
        pin_memory=on_gpu,
    )
    recent: deque[list[Tensor]] = deque(maxlen=_ECHO_DELAY)
    for batch in loader:
        recent.append([each.to(device, non_blocking=True).permute(0, 3, 1, 2) for each in batch])
        yield recent[-1][0] / 255, recent[-1][1] / 255
        yield recent[0][0].flip(3) / 255, recent[0][1].flip(3) / 255


class _Batches(Dataset[list[np.ndarray]]):
    def __init__(self, scenes: Scenes, size: int) -> None:
        self.scenes, self.size = scenes, size

    def __getitem__(self, order: Any) -> list[np.ndarray]:
        seed, self.scenes.hard = order  # a worker's own copy would never learn of new hard places
        rng = random.Random(seed)
        side, share = rng.choice(_BATCHES)
        made = [self.scenes.make(side, rng) for _ in range(max(1, share * self.size // 20))]
        return [
            np.stack([np.atleast_3d(each) for each in part]) for part in zip(*made, strict=True)
        ]
