"""A further section of the report, in a form that the page can show whatever it is about."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Line:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    dashed: bool = False


@dataclass(frozen=True)
class Plot:
    x: str  #: the axes' labels
    y: str
    lines: list[Line]
    shares: bool = True  #: y runs from 0 to 100%


@dataclass(frozen=True)
class Study:
    title: str
    finding: str  #: a sentence for the verdict
    method: str
    columns: list[str] = field(default_factory=list)
    #: Each cell is a text, a number, None, or a figure from `intervals.share`.
    rows: list[list[Any]] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
