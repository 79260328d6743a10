"""benchmarks/everything.py covers everything, counts rightly and judges by its rule."""

import dataclasses
import inspect
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest
import torch
import typer
from torch import nn

import patchwash as pw
from patchwash.cli.attack_routes import ROUTES
from patchwash.cli.main import app
from patchwash.models.quick.search import search_copy

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the benchmark forks and reads /proc"
)


@pytest.fixture
def timed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return lambda name: import_module(f"timed.{name}")


def public_names(module, prefix=""):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from public_names(thing, f"{name}.")
        elif inspect.isfunction(thing) or not (
            dataclasses.is_dataclass(thing) or issubclass(thing, Exception | tuple)
        ):
            yield prefix + name


def methods(kind):
    names = (name for name, each in vars(kind).items() if inspect.isfunction(each))
    return [f"{kind.__name__}.{name}" for name in names if not name.startswith("_")]


def commands(group, prefix="patchwash"):
    for name, each in group.commands.items():
        if hasattr(each, "commands"):
            yield from commands(each, f"{prefix} {name}")
        elif not each.hidden:
            yield f"{prefix} {name}"


def test_every_public_name_and_command_has_a_row(timed):
    wanted = {*public_names(pw), *methods(pw.Cleaner), *methods(pw.Guard)}
    wanted |= {*commands(typer.main.get_command(app)), *(f"patchwash attack {m}" for m in ROUTES)}
    rows = timed("rows").chosen([])
    assert wanted - {each.name for each in rows} == set()
    assert len({each.label for each in rows}) == len(rows)


def test_passes_through_a_search_copy_are_counted(timed):
    layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 5)
    model, passes = nn.Sequential(*layers).eval().requires_grad_(False), timed("passes")
    quick = search_copy(model, torch.rand(1, 3, 7, 7))
    with passes.counting([passes.Given(model)]) as counted:
        quick(torch.rand(4, 3, 7, 7, requires_grad=True)).sum().backward()
        quick(torch.rand(2, 3, 7, 7, requires_grad=True))
        model(torch.rand(3, 3, 7, 7))
        nn.Linear(72, 6)(torch.rand(50, 72))
    assert [(each.forward, each.backward) for each in counted.values()] == [(9, 4)]


@pytest.mark.parametrize(
    ("seconds", "bare", "peer", "expected"),
    [
        ([1, 10], 8, None, "ok"),
        ([1, 10], 7.9, None, "SLOW"),
        ([1, 10], 1, 20, "ok"),
        ([1, 10], 1, 19, "SLOW"),
        ([1, 13], 13, None, "GROWS"),
        ([1, 10], 0, None, "grows well"),
        ([10], 0, None, "no yardstick"),
    ],
)
def test_verdicts(timed, seconds, bare, peer, expected):
    result = {"seconds": seconds, "bare_seconds": [bare / 10, bare]}
    result |= {"peer": "ART", "peer_seconds": peer} if peer else {}
    assert timed("verdict").judge(result)[0] == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_counts_towards_the_cap(timed):
    processes = timed("processes")
    cap = processes.watched(lambda peak: peak()) + 50_000_000

    def with_greedy_worker(_):
        worker = processes.FORK.Process(target=lambda: (b"x" * 100_000_000, time.sleep(30)))
        worker.start()
        worker.join()

    with pytest.raises(ChildProcessError, match="over the cap"):
        processes.watched(with_greedy_worker, cap)
