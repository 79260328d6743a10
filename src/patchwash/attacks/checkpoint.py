"""The steps of a descent that resumes where it was stopped, to the same result."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from patchwash.data.digest import seed_from
from patchwash.data.journal import Piece, next_place
from patchwash.models.random_state import reseed

_SECONDS_BETWEEN_SAVES = 10


def resumable_steps(
    steps: int, generator: torch.Generator, state: Callable[[], list[Tensor]]
) -> Iterator[int]:
    """`range(steps)`, less those that the journal of the surrounding training has kept.

    `state` gives the tensors that go from one step to the next, which a resume overwrites. The
    first step always runs, since the victim makes its search copy from that scene.
    """
    if not (place := next_place()):
        yield from range(steps)
        return
    journal, key, number = place
    stored, step, device, saved_at = journal.load(key), 0, state()[0].device, time.monotonic()
    while True:
        # Random models draw from the global generators, whose state is then known.
        reseed(seed_from(generator.initial_seed(), (number, step)), device)
        if step == steps:
            return
        yield step
        step += 1
        if stored:
            (tensors, step), stored = stored, None
            generator.set_state(tensors["generator"])
            for index, own in enumerate(state()):
                own.copy_(tensors[str(index)])
        elif step == steps or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
            # Copies, since safetensors refuses tensors that share memory.
            tensors = {str(index): own.to("cpu", copy=True) for index, own in enumerate(state())}
            journal.save(key, Piece(tensors | {"generator": generator.get_state()}, step))
            saved_at = time.monotonic()
