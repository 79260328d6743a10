"""Run file jobs on several cores. A worker that dies loses one file, not the run."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from patchwash.clean.cleaner import Cleaner
from patchwash.clean.files import Report, clean_file
from patchwash.clean.plan import Job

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
) -> Generator[Report, None, None]:
    """Yield a report per job as it ends. `settings` are Cleaner's; progress counts files."""
    cleaner = Cleaner(**settings)  # bad settings fail here, once
    yield from (Report(str(job.source), error=job.error) for job in jobs if job.error)
    queue = deque(job for job in jobs if not job.error)
    done = len(jobs) - len(queue)
    count = min(workers or min(_count_cores(), _DEFAULT_MOST), len(queue))
    if count <= 1:
        for job in queue:
            yield clean_file(job, cleaner, lambda share, _: on_progress(done + share))
            on_progress(done := done + 1)
        return
    pool: dict[Any, _Worker] = {}
    try:
        while queue or any(worker.jobs for worker in pool.values()):
            while queue and len(pool) < count:
                worker = _Worker(settings, list(pool))
                pool[worker.pipe] = worker
            for worker in pool.values():
                if queue and not worker.jobs:
                    worker.take(queue, min(_CHUNK_FILES, 1 + len(queue) // (4 * count)))
            for pipe in wait(list(pool)):
                if report := _receive(pool, pipe, queue):
                    done += 1
                    yield report
            on_progress(done + sum(worker.share for worker in pool.values()))
    finally:
        for worker in pool.values():
            worker.process.terminate()
        for worker in pool.values():
            worker.bury()


class _Worker:
    def __init__(self, settings: dict[str, Any], other_pipes: list[Any]) -> None:
        self.jobs: deque[Job] = deque()
        self.share = 0.0
        self.partials: list[Path] = []
        self.pipe, far_end = _CONTEXT.Pipe()
        arguments = (far_end, [self.pipe, *other_pipes], settings)
        self.process = _CONTEXT.Process(target=_work, args=arguments, daemon=True)
        self.process.start()
        far_end.close()

    def take(self, queue: deque[Job], most: int) -> None:
        size = 0
        while queue and len(self.jobs) < most and size < _CHUNK_BYTES:
            size += queue[0].size
            self.jobs.append(queue.popleft())
        with suppress(OSError):  # if it has died, the next read says so
            self.pipe.send(self.jobs)

    def bury(self) -> None:
        self.process.join(1)  # a codec may be busy for long, with nothing on disk to tidy
        self.process.kill()
        self.process.join()
        with suppress(EOFError, OSError):  # its last words may name further partial files
            while self.pipe.poll():
                if not isinstance(message := self.pipe.recv(), Report):
                    self.partials = message[1]
        self.pipe.close()
        for partial in self.partials:
            partial.unlink(missing_ok=True)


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
        worker.share, worker.partials = message
        return None
    worker.jobs.popleft()
    worker.share = 0
    return message


def _work(pipe: Any, inherited: list[Any], settings: dict[str, Any]) -> None:
    for other in inherited:  # held open, they would hide the parent's death
        other.close()
    # The parent answers Ctrl-C. Its signal to stop unwinds the stack, which removes partial files.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # the progress bar's may be locked
    torch.set_num_threads(1)
    cleaner = Cleaner(**settings)
    with suppress(EOFError, OSError):
        while True:
            for job in pipe.recv():
                pipe.send(clean_file(job, cleaner, lambda *progress: pipe.send(progress)))


def _count_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
