"""An audit cut into parts, which other processes may compute into its journal ahead of it.

The audit itself then runs as after a resume. Whatever no part has covered, it computes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from patchwash.data.journal import Journal

#: A label, and parts that need nothing from each other.
Stage = tuple[str, list[Any]]


@dataclass(frozen=True)
class Work:
    identity: str  #: a fingerprint of weights and settings, the same on any hardware
    keys: tuple[str, ...]  #: each defence's in the journal, which may depend on the hardware
    journal: Journal
    stages: Callable[[], Iterable[Stage]]
    compute: Callable[[Any, tuple[str, ...]], None]  #: one part, to be filed under the given keys


#: Called once an audit is checked and loaded, before its long work.
OnPrepared = Callable[[Work], None]


@dataclass(frozen=True)
class Part:
    """Of a classifier's audit. With neither chunk nor lane, it only trains the defence's patch."""

    defense: int
    chunk: int | None = None  #: the first position of the one chunk to attack
    #: Sanity checks go by the results of earlier chunks, so they are dealt out by attack instead.
    lane: int | None = None
    _checks: dict[str, int] = field(default_factory=dict)

    def has_check(self, name: str, lanes: int) -> bool:
        return self._checks.setdefault(name, len(self._checks)) % lanes == self.lane
