"""Map a function over items with Ray Data. Each worker builds the function once."""

import logging
import os
import pickle
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from patchwash.allocator import keep_freed_memory
from patchwash.cluster.connect import LOCAL, connected
from patchwash.errors import PatchwashError

Function = Callable[[Any], Any]

LOST = "its worker died each time: out of memory, or a crash"

_built: dict[str, Function] = {}  # in a worker, by the run


def count_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def count_gpus() -> float:
    """Those of the Ray that is connected."""
    import ray

    return ray.cluster_resources().get("GPU", 0)


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


@dataclass(frozen=True)
class Brief:
    """What a worker needs in order to act as this process would."""

    build: Callable[[], Function]  #: loads the models. An item may come twice to what it returns
    marker: Path  #: a spare name among the outputs, by which workers prove that they share them
    threads: int = 1
    gpu: float = 0  #: the share of one that a worker takes
    folder: Path = field(default_factory=Path.cwd)
    umask: int = field(default_factory=_umask)
    run: str = field(default_factory=secrets.token_hex)

    def __call__(self, items: list[Any]) -> list[Any]:
        if self.run not in _built:
            if not (self.folder / self.marker).exists():
                raise PatchwashError(
                    f"a Ray worker cannot see {self.folder / self.marker.parent}: all nodes need "
                    "the working folder, the inputs and the output under the same paths"
                )
            os.chdir(self.folder)
            os.umask(self.umask)
            keep_freed_memory()
            torch.set_num_threads(self.threads)
            _built.clear()
            _built[self.run] = self.build()
        return [_built[self.run](item) for item in items]


@dataclass(frozen=True)
class Crew:
    brief: Brief
    options: dict[str, Any]  #: of `Dataset.map`

    def map(self, batches: Sequence[list[Any]]) -> Iterator[tuple[Any, Any]]:
        """Each item once, with its result, as they finish. None if it kills every worker."""
        for _ in range(2):
            left = dict(enumerate(batches))
            for number, results in self._attempt(batches) if batches else ():
                yield from zip(left.pop(number), results, strict=True)
            batches = [[item] for batch in left.values() for item in batch]  # to find the culprit
        yield from ((item, None) for (item,) in batches)

    def _attempt(self, batches: Sequence[list[Any]]) -> Iterator[tuple[int, list[Any]]]:
        import ray

        brief = ray.cloudpickle.dumps(self.brief)

        # It names nothing of patchwash, so that it can report a node that lacks the package.
        def work(row: dict[str, Any]) -> dict[str, Any]:
            try:
                answer = pickle.loads(brief)(pickle.loads(row["data"]))
            except Exception as error:
                kind = type(error).__name__
                answer = f"a Ray worker failed: {kind}: " * (kind != "PatchwashError") + str(error)
            return {"number": row["number"], "data": pickle.dumps(answer)}

        rows = [{"number": n, "data": pickle.dumps(batch)} for n, batch in enumerate(batches)]
        with warnings.catch_warnings(action="ignore"):  # `max_retries` goes in Ray 2.64
            given = ray.data.from_items(rows, override_num_blocks=len(rows))
            done: Any = given.map(work, **self.options)
        for block in done.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for row in block.to_pylist():
                if isinstance(answer := pickle.loads(row["data"]), str):
                    raise PatchwashError(answer)
                yield row["number"], answer


@contextmanager
def crew_at(address: str, brief: Brief, workers: int | None) -> Iterator[Crew]:
    """At most `workers` run at once; by default as many as there is room for."""
    with connected(address, workers or max(1, count_cores() // brief.threads)):
        import ray.data

        if brief.gpu and not count_gpus():  # Ray would wait for one for ever
            raise PatchwashError(f"the Ray at {address} has no GPU: pass --device cpu")
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.max_errored_blocks = -1  # `map` deals with what is missing
        context.execution_no_progress_timeout_s = -1  # a video or a patch may take hours
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
        # Tasks, since actors would be started afresh, and load again, for each `map`.
        options = {
            "compute": ray.data.TaskPoolStrategy(size=workers),
            "num_cpus": 1 if address == LOCAL else min(brief.threads, largest or brief.threads),
            "num_gpus": float(brief.gpu),
            "max_calls": 0,
            "max_retries": 1,
        }
        brief.marker.parent.mkdir(parents=True, exist_ok=True)
        brief.marker.touch()
        try:
            yield Crew(brief, options)
        except ray.exceptions.RayError as error:
            raise PatchwashError(f"Ray failed: {str(error).strip()[:300]}") from error
        finally:
            brief.marker.unlink(missing_ok=True)
