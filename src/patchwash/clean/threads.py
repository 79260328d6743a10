"""File jobs in threads, which decode and encode side by side and share one GPU.

Processes cannot do that: CUDA does not survive a fork, and each would load a context of its own.
"""

import warnings
from collections import deque
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from threading import Event

from patchwash.clean.admission import has_room
from patchwash.clean.files import FileCleaner, OnProgress, Report
from patchwash.clean.plan import Job

_SECONDS_PER_UPDATE = 0.25


def in_threads(
    queue: deque[Job],
    clean: FileCleaner,
    count: int,
    most_pixels: int | None,
    under_way: OnProgress,
) -> Generator[Report, None, None]:
    running: dict[Future[Report], Job] = {}
    shares: dict[int, float] = {}
    stopped = Event()

    def work(job: Job) -> Report:
        def on_progress(share: float) -> None:
            if stopped.is_set():  # only the main thread hears Ctrl-C, and a video may take hours
                raise KeyboardInterrupt
            shares[id(job)] = share

        report = clean(job, on_progress)
        shares.pop(id(job), None)
        return report

    # The filters belong to the process, so the threads' own blocks would restore each other's.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(count) as pool:
        try:
            while queue or running:
                while queue and len(running) < count:
                    if not has_room(
                        queue[0], (job.pixels for job in running.values()), most_pixels
                    ):
                        break
                    job = queue.popleft()
                    running[pool.submit(work, job)] = job
                for future in wait(running, _SECONDS_PER_UPDATE, FIRST_COMPLETED).done:
                    del running[future]
                    yield future.result()
                under_way(sum(shares.copy().values()))
        finally:
            stopped.set()
