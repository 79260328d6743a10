"""What a row of the table is."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from patchwash.cli.main import main

GROWTH = 10  #: the large input over the small one


@dataclass
class Setting:
    """Of the whole run. Each row's process inherits it."""

    inputs: Path = Path()
    outputs: Path = Path()
    device: str = "cpu"
    cpu_time: bool = False


SETTING = Setting()


@dataclass
class Job:
    """One input, ready to run. Its bare work is the passes through `nets`, plus `plain`."""

    run: Callable[[], object]
    nets: Sequence = ()  #: see passes.py
    plain: Callable[[], object] | None = None
    peers: dict[str, Callable[[], object]] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    name: str  #: public: `attacks.pgd`, `Cleaner.fill` or `patchwash train vae`
    case: str  #: `{}` stands for the two sizes
    small: float | None  #: None if it takes no input that could grow
    make: Callable[..., Job]

    @property
    def sizes(self):
        return [None] if self.small is None else [self.small, GROWTH * self.small]

    @property
    def label(self):
        sizes = " / ".join(f"{size:,g}" for size in self.sizes if size)
        return f"{self.name}: {self.case.format(sizes)}"


ROWS: list[Row] = []


def row(name, case, small=None, /, **given):
    """Registers `make(size, **given)` as a row. Stack it for several."""

    def register(make):
        ROWS.append(Row(name, case, small, lambda size: make(size, **given)))
        return make

    return register


_numbers = itertools.count()


def fresh(ending=""):
    """A new path for each run, or a job would resume the last."""
    return SETTING.outputs / f"{next(_numbers)}{ending}"


def command(name, *arguments, ending="", **options):
    """Runs `patchwash NAME` in this process. An option that is True is a bare flag."""
    words = [*name.split(), *map(str, arguments)]
    for option, value in (options | {"device": SETTING.device}).items():
        words += [f"--{option.replace('_', '-')}", *[str(value)] * (value is not True)]

    def run(output=None):
        try:
            main([*words, "--output", str(output or fresh(ending))])
        except SystemExit as stop:
            if stop.code:
                raise

    return run


def finished():
    """Wait for an accelerator, so that a clock may be read."""
    if SETTING.device != "cpu":
        torch.accelerator.synchronize()
