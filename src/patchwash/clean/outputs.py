"""Put a job's outputs in place whole, and know them again after a stop."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from patchwash.clean.plan import Job, in_the_way
from patchwash.clean.receipts import read_receipt, receipt_path, write_receipt
from patchwash.data.atomic import atomic_path
from patchwash.data.digest import hash_of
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
def publishing(job: Job, key: str, report: dict[str, Any]) -> Iterator[list[Path]]:
    """Yield a path to write for each target. `report` is read when the block ends."""
    with ExitStack() as stack:
        partials = [stack.enter_context(atomic_path(target)) for target in job.targets]
        # From the first byte, others may do no more with an output than with its input.
        for path in partials:
            path.touch(job.source.stat().st_mode & 0o666 | 0o600)
        yield partials
        figures = {k: v for k, v in report.items() if k not in ("input", "output", "mask")}
        write_receipt(job.output, key, [hash_of(path) for path in partials], figures)


def failed_write(job: Job, error: Exception) -> str | None:
    """The cause, if the fault is the output's: a report would otherwise blame the input."""
    ours = (*job.targets, *job.output.parents, receipt_path(job.output))
    if isinstance(error, OSError) and error.filename in map(str, ours):
        return f"cannot write {job.output}: {error.strerror}"
    return None
