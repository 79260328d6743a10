"""Run file jobs on several cores, or on Ray. A worker that dies loses one file, not the run."""

import gc
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch

from patchwash.clean.files import FileCleaner, Report
from patchwash.clean.plan import Job
from patchwash.clean.receipts import new_partial_path, receipt_path, remove_partials
from patchwash.cluster.connect import LOCAL
from patchwash.cluster.crew import LOST, Brief, count_cores, crew_at
from patchwash.errors import PatchwashError
from patchwash.models.hardware import device_of

_CHUNK_FILES = 16
_CHUNK_BYTES = 1_000_000
_DEFAULT_MOST = 8  # each may need a gigabyte
# A fork shares the imports, which take longer than hundreds of photos do.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def clean_files(
    jobs: list[Job],
    settings: dict[str, Any],
    workers: int | None,
    on_progress: Callable[[float], None],
    ray: str | None = None,
) -> Generator[Report, None, None]:
    """Yield a report per job as it ends. `settings` are Cleaner's; progress counts files."""
    clean = FileCleaner(settings)  # bad settings fail here, once
    yield from (Report(str(job.source), error=job.error) for job in jobs if job.error)
    queue = deque(job for job in jobs if not job.error)
    outputs, done, written = [job.output for job in queue], len(jobs) - len(queue), set()
    if ray in (None, LOCAL):
        workers = min(workers or min(count_cores(), _DEFAULT_MOST), len(queue))

    def under_way(share: float) -> None:
        on_progress(done + share)

    if ray and queue:
        reports = _on_ray(queue, settings, clean, ray, workers)
    elif workers and workers > 1:
        reports = _on_cores(queue, settings, workers, under_way)
    else:
        reports = (clean(job, under_way) for job in queue)
    remove_partials(outputs)  # those of a run that was killed
    try:
        with closing(reports):
            for report in reports:
                written.add(report.output)
                yield report
                on_progress(done := done + 1)
    finally:
        remove_partials(outputs)
    for output in outputs:
        # One that was refused keeps its receipt: the options may have been mistyped.
        if str(output) in written or not os.path.lexists(output):
            with suppress(OSError):
                receipt_path(output).unlink()


def _take(queue: deque[Job], workers: int) -> list[Job]:
    """Small files go several at a time, but fewer towards the end."""
    jobs: list[Job] = []
    most = min(_CHUNK_FILES, 1 + len(queue) // (4 * workers))
    while queue and len(jobs) < most and sum(job.size for job in jobs) < _CHUNK_BYTES:
        jobs.append(queue.popleft())
    return jobs


def _on_ray(
    queue: deque[Job], settings: dict[str, Any], own: FileCleaner, address: str, workers: int | None
) -> Generator[Report, None, None]:
    build, marker = partial(_build, settings, own.key), new_partial_path(queue[0].output)
    batches = []
    while queue:
        batches.append(_take(queue, workers or _DEFAULT_MOST))
    brief = Brief(build, marker, gpu=device_of(own.cleaner).type == "cuda")
    with crew_at(address, brief, workers) as crew:
        for job, report in crew.map(batches):
            yield report or Report(str(job.source), error=LOST)


def _build(settings: dict[str, Any], key: str) -> FileCleaner:
    if (clean := FileCleaner(settings)).key != key:
        raise PatchwashError("a Ray worker has other weights, or another version of patchwash")
    return clean


def _on_cores(
    queue: deque[Job], settings: dict[str, Any], count: int, under_way: Callable[[float], None]
) -> Generator[Report, None, None]:
    pool: dict[Any, _Worker] = {}
    try:
        while queue or any(worker.jobs for worker in pool.values()):
            while queue and len(pool) < count:
                worker = _Worker(settings, list(pool))
                pool[worker.pipe] = worker
            for worker in pool.values():
                if queue and not worker.jobs:
                    worker.give(_take(queue, count))
            for pipe in wait(list(pool)):
                if report := _receive(pool, pipe, queue):
                    yield report
            under_way(sum(worker.share for worker in pool.values()))
    finally:
        for worker in pool.values():
            worker.process.terminate()
        for worker in pool.values():
            worker.bury()


class _Worker:
    def __init__(self, settings: dict[str, Any], other_pipes: list[Any]) -> None:
        self.jobs: deque[Job] = deque()
        self.share = 0.0
        self.pipe, far_end = _CONTEXT.Pipe()
        arguments = (far_end, [self.pipe, *other_pipes], settings)
        self.process = _CONTEXT.Process(target=_work, args=arguments, daemon=True)
        self.process.start()
        far_end.close()

    def give(self, jobs: list[Job]) -> None:
        self.jobs.extend(jobs)
        with suppress(OSError):  # if it has died, the next read says so
            self.pipe.send(self.jobs)

    def bury(self) -> None:
        self.process.join(1)  # a codec may be busy for long, with nothing on disk to tidy
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _receive(pool: dict[Any, _Worker], pipe: Any, queue: deque[Job]) -> Report | None:
    worker = pool[pipe]
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        pool.pop(pipe).bury()
        if not worker.jobs:
            return None
        lost = worker.jobs.popleft()
        queue.extendleft(reversed(worker.jobs))
        cause = f"its worker died with status {worker.process.exitcode}: out of memory, or a crash"
        return Report(str(lost.source), error=cause)
    if not isinstance(message, Report):
        worker.share = message
        return None
    worker.jobs.popleft()
    worker.share = 0
    return message


def _work(pipe: Any, inherited: list[Any], settings: dict[str, Any]) -> None:
    gc.freeze()  # freeing the parent's garbage may wait for threads that a fork does not have
    for other in inherited:  # held open, they would hide the parent's death
        other.close()
    # The parent answers Ctrl-C. Its signal to stop unwinds the stack, which removes partial files.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # the progress bar's may be locked
    torch.set_num_threads(1)
    clean = FileCleaner(settings)
    with suppress(EOFError, OSError):
        while True:
            for job in pipe.recv():
                pipe.send(clean(job, pipe.send))
