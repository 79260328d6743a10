"""Put a job's outputs in place whole, and know them again after a stop."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from patchwash.clean.plan import Job, in_the_way
from patchwash.clean.receipts import hash_of, new_partial_path, read_receipt, write_receipt
from patchwash.errors import PatchwashError


def finished_figures(job: Job, key: str) -> dict[str, Any] | None:
    """The report's figures, if every output is what this input and these settings gave."""
    receipt = read_receipt(job.output, key)
    hashes = dict(zip(job.targets, receipt["hashes"], strict=True)) if receipt else {}
    others = [
        p for p in job.targets if not (p in hashes and p.is_file() and hash_of(p) == hashes[p])
    ]
    for path in others:
        if os.path.lexists(path) and not job.overwrite:
            raise PatchwashError(in_the_way(path))
    return receipt["figures"] if receipt and not others else None


@contextmanager
def partials_of(job: Job) -> Iterator[list[Path]]:
    partials = [new_partial_path(job.output) for _ in job.targets]
    try:
        yield partials
    finally:
        for path in partials:
            with suppress(OSError):
                path.unlink()


def begin(job: Job, partials: list[Path]) -> None:
    """From the first byte, others may do no more with an output than with its input."""
    with writing(job):
        job.output.parent.mkdir(parents=True, exist_ok=True)
        for path in partials:
            path.touch(job.source.stat().st_mode & 0o666 | 0o600)


def publish(job: Job, partials: list[Path], key: str, report: dict[str, Any]) -> None:
    figures = {k: v for k, v in report.items() if k not in ("input", "output", "mask")}
    with writing(job):
        write_receipt(job.output, key, [hash_of(path) for path in partials], figures)
        for path, target in reversed(list(zip(partials, job.targets, strict=True))):
            path.replace(target)


@contextmanager
def writing(job: Job) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # the report would otherwise blame the input
        raise PatchwashError(f"cannot write {job.output}: {error.strerror}") from error
