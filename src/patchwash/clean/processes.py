"""File jobs in worker processes. One that dies loses one file at most, not the run."""

import gc
import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import torch

from patchwash.allocator import release_freed_memory
from patchwash.clean.admission import take_batch
from patchwash.clean.files import FileCleaner, OnProgress, Report
from patchwash.clean.plan import Job
from patchwash.errors import PatchwashError

# A fork shares the imports, which take longer than hundreds of photos do.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def in_processes(
    queue: deque[Job],
    settings: dict[str, Any],
    count: int,
    most_pixels: int | None,
    under_way: OnProgress,
) -> Generator[Report, None, None]:
    lost: list[tuple[Job, int]] = []
    yield from _run(queue, settings, count, most_pixels, under_way, lost)
    # Large files that ran out of memory together may fit one at a time.
    queue, lost = deque(job for job, _ in lost), []
    yield from _run(queue, settings, 1, None, under_way, lost)
    for job, status in lost:
        cause = f"its worker died with status {status}: out of memory, or a crash"
        yield Report(str(job.source), error=cause)


def _run(
    queue: deque[Job],
    settings: dict[str, Any],
    count: int,
    most_pixels: int | None,
    under_way: OnProgress,
    lost: list,
) -> Generator[Report, None, None]:
    pool: dict[Any, _Worker] = {}
    try:
        while queue or any(worker.jobs for worker in pool.values()):
            while queue and len(pool) < count:
                worker = _Worker(settings, list(pool))
                pool[worker.pipe] = worker
            for worker in pool.values():
                if queue and not worker.jobs:
                    running = [each.pixels() for each in pool.values()] if most_pixels else []
                    worker.give(take_batch(queue, count, running, most_pixels))
            for pipe in wait(list(pool)):
                if report := _receive(pool, pipe, queue, lost):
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
        self.share, self.is_waiting = 0.0, False
        self.pipe, far_end = _CONTEXT.Pipe()
        arguments = (far_end, [self.pipe, *other_pipes], settings)
        self.process = _CONTEXT.Process(target=_work, args=arguments, daemon=True)
        self.process.start()
        far_end.close()

    def pixels(self) -> int:
        return max((job.pixels for job in self.jobs), default=0)

    def give(self, jobs: list[Job]) -> None:
        """With none, it is left waiting for room, and gives back the memory that it has freed."""
        if not jobs and self.is_waiting:
            return
        self.jobs.extend(jobs)
        self.is_waiting = not jobs
        with suppress(OSError):  # if it has died, the next read says so
            self.pipe.send(self.jobs)

    def bury(self) -> None:
        self.process.join(1)  # a codec may be busy for long, with nothing on disk to tidy
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _receive(pool: dict[Any, _Worker], pipe: Any, queue: deque[Job], lost: list) -> Report | None:
    worker = pool[pipe]
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        pool.pop(pipe).bury()
        if worker.jobs:
            lost.append((worker.jobs.popleft(), worker.process.exitcode))
            queue.extendleft(reversed(worker.jobs))
        return None
    if isinstance(message, PatchwashError):
        raise message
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
        try:
            while True:
                if not (jobs := pipe.recv()):
                    release_freed_memory()
                for job in jobs:
                    pipe.send(clean(job, pipe.send))
        except PatchwashError as error:
            pipe.send(error)
