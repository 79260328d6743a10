"""What a long attack has done so far, kept on disk so that it resumes to the same result."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.data.digest import digest, seed_from
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError
from patchwash.models.random_state import reseed

_KIND = "an attack's checkpoint"
_SECONDS_BETWEEN_SAVES = 10

#: Gives the tensors that a descent carries from one step to the next.
State = Callable[[], list[Tensor]]
_Piece = tuple[list[Tensor], Any]

_ACTIVE: ContextVar["Checkpoint | None"] = ContextVar("checkpoint", default=None)


class Checkpoint:
    """The folder must belong to one run's settings. Whatever is damaged there is done again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._saved_at = folder, time.monotonic()
        self._descents: Iterator[str] = iter(())
        self._unsaved: dict[str, _Piece] = {}

    @contextmanager
    def keeping_descents(self, *trained_on: Any) -> Iterator[None]:
        """Every descent in expectation resumes, as long as they start in the same order."""
        key = digest(*trained_on)
        self._descents = (f"descent-{key}-{number}" for number in count())
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def value(
        self, name: str, compute: Callable[[], Any], valid: Callable[[Any], bool] = bool
    ) -> Any:
        """The JSON that `compute` gave before the stop if it is still `valid`, or else anew."""
        if (stored := self._load(name)) and valid(stored[1]):
            return stored[1]
        self._path(name).unlink(missing_ok=True)
        value = compute()
        self._keep(name, [], value)
        return value

    def save(self) -> None:
        for name, (tensors, value) in self._unsaved.items():
            info = {"value": value, "digest": digest(value, *tensors)}
            save_tensors(self._path(name), _KIND, {str(n): t for n, t in enumerate(tensors)}, info)
        self._unsaved, self._saved_at = {}, time.monotonic()

    def steps(self, steps: int, generator: torch.Generator, state: State) -> Iterator[int]:
        """The first step always runs, since the victim makes its search copy from that scene."""
        name, step, device = next(self._descents), 0, state()[0].device
        stored = self._load(name)
        while True:
            # Random models draw from the global generators, whose state is then known.
            reseed(seed_from(generator.initial_seed(), name, step), device)
            if step == steps:
                return
            yield step
            step += 1
            if stored:
                ((drawn, *tensors), step), stored = stored, None
                generator.set_state(drawn)
                for own, kept in zip(state(), tensors, strict=True):
                    own.copy_(kept)
            elif step == steps or self._due():
                copies = [each.to("cpu", copy=True) for each in state()]
                self._keep(name, [generator.get_state(), *copies], step)

    def _keep(self, name: str, tensors: list[Tensor], value: Any) -> None:
        self._unsaved[name] = tensors, value
        if self._due():
            self.save()

    def _due(self) -> bool:
        return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _load(self, name: str) -> _Piece | None:
        try:
            named, info = load_tensors(self._path(name), _KIND)
            tensors, value = [named[str(n)] for n in range(len(named))], info["value"]
            return (tensors, value) if info["digest"] == digest(value, *tensors) else None
        except (PatchwashError, KeyError):
            return None


def resumable_steps(steps: int, generator: torch.Generator, state: State) -> Iterator[int]:
    """`range(steps)`, less those that the checkpoint in use has kept. It overwrites `state()`."""
    checkpoint = _ACTIVE.get()
    return checkpoint.steps(steps, generator, state) if checkpoint else iter(range(steps))
