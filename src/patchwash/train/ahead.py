"""Batches made in threads while a GPU learns from earlier ones."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")

_WORKERS = 4  # more would mostly wait for Python's lock


def workers_for(device: torch.device) -> int:
    """None for the CPU, whose cores are busy learning."""
    return 0 if device.type == "cpu" else _WORKERS


@contextmanager
def ahead(make: Callable[[int], T], steps: int, workers: int) -> Iterator[Callable[[int], T]]:
    """`make`, for consecutive steps. With workers, it must draw from no shared generator."""
    if not workers:
        yield make
        return
    coming: dict[int, Future[T]] = {}

    def made(step: int) -> T:
        for later in range(step + len(coming), min(step + workers + 1, steps)):
            coming[later] = pool.submit(make, later)
        return coming.pop(step).result()

    with ThreadPoolExecutor(workers) as pool:
        yield made
