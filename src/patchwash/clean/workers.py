"""Run file jobs in this process, on several cores, on a GPU or on Ray."""

import os
from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from patchwash.clean.admission import PIXELS_AT_ONCE, take_batch
from patchwash.clean.files import FileCleaner, OnProgress, Report
from patchwash.clean.plan import Job
from patchwash.clean.processes import in_processes
from patchwash.clean.receipts import receipt_path
from patchwash.clean.threads import in_threads
from patchwash.cluster.connect import LOCAL, connected
from patchwash.cluster.crew import LOST, Brief, count_cores, count_gpus, crew_at
from patchwash.data.atomic import new_partial_path, remove_partials
from patchwash.errors import PatchwashError, check_choice
from patchwash.models.hardware import device_of

_DEFAULT_MOST = 8  # each may need a gigabyte
_GPU_SHARE = 1 / 4  # on a GPU, a worker spends most of its time on decoding and encoding


def clean_files(
    jobs: list[Job],
    settings: dict[str, Any],
    workers: int | None,
    on_progress: OnProgress,
    ray: str | None = None,
    device: str = "cpu",
) -> Generator[Report, None, None]:
    """Yield a report per job as it ends. `settings` are Cleaner's; progress counts files."""
    if ray:  # it hands out the GPUs itself, and this machine may have none
        check_choice("device for Ray", device := device.strip().lower(), ("auto", "cpu", "cuda"))
    clean = FileCleaner(settings, "cpu" if ray else device)  # bad settings fail here, once
    yield from (Report(str(job.source), error=job.error) for job in jobs if job.error)
    queue = deque(job for job in jobs if not job.error)
    outputs, done, written = [job.output for job in queue], len(jobs) - len(queue), set()
    targets = [target for job in queue for target in job.targets]
    most_pixels = None if workers else PIXELS_AT_ONCE
    if ray in (None, LOCAL):
        workers = min(workers or min(count_cores(), _DEFAULT_MOST), len(queue))

    def under_way(share: float) -> None:
        on_progress(done + share)

    if ray and queue:
        reports = _on_ray(queue, settings, clean.key, ray, workers, device)
    elif not workers or workers == 1:
        reports = (clean(job, under_way) for job in queue)
    elif device_of(clean.cleaner).type == "cpu":
        reports = in_processes(queue, settings, workers, most_pixels, under_way)
    else:
        reports = in_threads(queue, clean, workers, most_pixels, under_way)
    remove_partials(targets)  # those of a run that was killed
    try:
        with closing(reports):
            for report in reports:
                written.add(report.output)
                yield report
                on_progress(done := done + 1)
    finally:
        remove_partials(targets)
    for output in outputs:
        # One that was refused keeps its receipt: the options may have been mistyped.
        if str(output) in written or not os.path.lexists(output):
            with suppress(OSError):
                receipt_path(output).unlink()


def _on_ray(
    queue: deque[Job],
    settings: dict[str, Any],
    key: str,
    address: str,
    workers: int | None,
    device: str,
) -> Generator[Report, None, None]:
    marker, batches = new_partial_path(queue[0].output), []
    while queue:
        batches.append(take_batch(queue, workers or _DEFAULT_MOST))
    with connected(address, workers or _DEFAULT_MOST):
        gpu = device == "cuda" or (device == "auto" and count_gpus() > 0)
        build = partial(_build, settings, key, device if gpu else "cpu")
        with crew_at(address, Brief(build, marker, gpu=gpu * _GPU_SHARE), workers) as crew:
            for job, report in crew.map(batches):
                yield report or Report(str(job.source), error=LOST)


def _build(settings: dict[str, Any], key: str, device: str) -> FileCleaner:
    if (clean := FileCleaner(settings, device)).key != key:
        raise PatchwashError("a Ray worker has other weights, or another version of patchwash")
    return clean
