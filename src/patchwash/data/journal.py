"""Finished pieces of a long run, kept on disk so that a stopped one resumes to the same result."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from patchwash.data.digest import digest
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError
from patchwash.version import __version__

_KIND = "a piece of a stopped run"


class Piece(NamedTuple):
    tensors: dict[str, Tensor]
    value: Any  #: JSON


class Place(NamedTuple):
    """Where one loop of a training keeps its state."""

    journal: "Journal"
    key: str
    number: int  #: of the loop within its training


_PLACES: ContextVar[Iterator[Place] | None] = ContextVar("places", default=None)


@dataclass(frozen=True)
class Journal:
    """A key must cover all that its piece depends on, so that a changed run never reuses it.

    A piece that is damaged, or that another version wrote, is computed again.
    """

    folder: Path | None  #: without one, nothing is kept

    def value(
        self, key: str, compute: Callable[[], Any], valid: Callable[[Any], bool] = lambda _: True
    ) -> Any:
        """The JSON that `compute` gave before the stop if it is still `valid`, or else anew."""
        if stored := self.load(key):
            if valid(stored.value):
                return stored.value
            self._path(key).unlink(missing_ok=True)  # `compute` may replace the files that it lists
        self.save(key, Piece({}, value := compute()))
        return value

    def tensors(self, key: str, train: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """What a training gives, on the CPU. One that was stopped half-way goes on from there."""
        if stored := self.load(key):
            return stored.tensors
        with self.training(key):
            tensors = {name: each.detach().cpu().contiguous() for name, each in train().items()}
        self.save(key, Piece(tensors, None))
        return tensors

    @contextmanager
    def training(self, key: str) -> Iterator[None]:
        """Each loop inside gets its `next_place` again, as long as they start in the same order."""
        token = _PLACES.set(Place(self, digest(key, number), number) for number in count())
        try:
            yield
        finally:
            _PLACES.reset(token)

    def load(self, key: str) -> Piece | None:
        if self.folder:
            with suppress(PatchwashError, KeyError):
                tensors, info = load_tensors(self._path(key), _KIND)
                return Piece(tensors, info["value"])
        return None

    def save(self, key: str, piece: Piece) -> None:
        if self.folder:
            save_tensors(self._path(key), _KIND, piece.tensors, {"value": piece.value})

    def discard(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, key: str) -> Path:
        assert self.folder
        return self.folder / f"{digest(__version__, key)}.safetensors"


def next_place() -> Place | None:
    """None outside `Journal.training`."""
    places = _PLACES.get()
    return next(places) if places else None
