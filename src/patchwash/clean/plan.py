"""Decide where each input goes, before anything is written."""

import os
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from patchwash.clean.receipts import receipt_path
from patchwash.data.atomic import HIDDEN
from patchwash.data.kinds import VIDEOS, kind_of_file, kind_of_name
from patchwash.errors import PatchwashError

Identity = tuple[int, int]  # the same for every path, symbolic link and hard link to a file


@dataclass
class Job:
    source: Path
    output: Path
    kind: str = ""
    size: int = 0
    mask: Path | None = None
    overwrite: bool = False
    error: str | None = None

    @property
    def targets(self) -> list[Path]:
        return [self.output, self.mask] if self.mask else [self.output]

    @cached_property
    def pixels(self) -> int:
        """What a picture's header declares. A video counts as nothing."""
        from patchwash.data.picture_size import declared_pixels  # planning loads no heavy library

        return 0 if self.kind in VIDEOS else declared_pixels(self.source)


@dataclass
class Plan:
    folder: Path  #: where the outputs go
    jobs: list[Job] = field(default_factory=list)  #: with an error, where one is known already
    others: int = 0  #: files that are neither pictures nor video
    in_output: int = 0  #: files left out because they lie in the output folder
    reached: int = 0  #: files for which a stopped run left a receipt


def plan_jobs(inputs: Sequence[Path], output: Path, *, masks: bool, overwrite: bool) -> Plan:
    named = kind_of_name(output) is not None and not output.is_dir()
    if named and (len(inputs) > 1 or inputs[0].is_dir()):
        raise PatchwashError(f"{output} names one file, but there are several: name a folder")
    if not named and output.exists() and not output.is_dir():
        raise PatchwashError(f"{output} is a file: name a folder")
    plan = Plan(output.parent if named else output)
    protected, taken = set[Identity](), dict[str, Path]()
    for root in dict.fromkeys(inputs):
        if root.is_dir() and output.is_dir() and root.samefile(output):
            raise PatchwashError(f"{output} is an input, and inputs are never overwritten")
        for source, name, in_output in _walk(root, Path(), _identity(output), (), False):
            job = Job(source, output if named else output / (name if name.parts else root.name))
            protected.add(_identity(source) or (0, 0))
            if in_output:
                plan.in_output += 1
            elif _examine(job, required=source == root):
                plan.jobs.append(job)
            else:
                plan.others += 1
    if not plan.jobs:
        raise PatchwashError(f"no pictures or video in {', '.join(map(str, inputs))}")
    folders: dict[Path, str] = {}
    for job in plan.jobs:
        if job.error:
            continue
        if masks:
            ending = ".mask.mkv" if job.kind in VIDEOS else ".mask.png"
            job.mask = job.output.with_name(job.output.name + ending)
        # Linked folders meet, and many disks ignore letter case and how an accent is spelt.
        if (parent := job.output.parent) not in folders:
            folders[parent] = os.path.realpath(parent)
        targets = {_fold(f"{folders[parent]}/{p.name}"): p for p in job.targets}
        job.overwrite, reached = overwrite, os.path.lexists(receipt_path(job.output))
        plan.reached += reached
        allowed = overwrite or reached  # the worker holds what exists against the receipt
        causes = (_obstacle(p, taken.get(key), protected, allowed) for key, p in targets.items())
        job.error = _conversion(job) or next(filter(None, causes), None)
        if not job.error:
            taken |= dict.fromkeys(targets, job.source)
    return plan


def _walk(
    path: Path, name: Path, output: Identity | None, above: tuple, in_output: bool
) -> Iterator[tuple[Path, Path, bool]]:
    """Each file, its name under the root, and whether the way to it leads through the output."""
    try:
        children = sorted(path.iterdir())
    except OSError:  # a file, or a folder that `_examine` will report
        yield path, name, in_output
        return
    if (folder := _identity(path)) not in above:  # a link may lead back up
        for child in children:
            if child.name.startswith(HIDDEN):  # what a stopped run left may look like a picture
                continue
            inside = in_output or folder == output
            yield from _walk(child, name / child.name, output, (*above, folder), inside)


def _examine(job: Job, required: bool) -> bool:
    """Fill in the job's kind or error. False if the file is none of our business."""
    try:
        status = job.source.stat()
        if stat.S_ISDIR(status.st_mode):
            raise PatchwashError("the folder cannot be read")
        if stat.S_ISREG(status.st_mode):
            job.kind, job.size = kind_of_file(job.source) or "", status.st_size
        if required and not job.kind:
            raise PatchwashError("not a picture or video")
    except (OSError, PatchwashError) as error:
        job.error = getattr(error, "strerror", None) or str(error)
    return bool(job.kind or job.error)


def _conversion(job: Job) -> str | None:
    old, new = kind_of_name(job.source), kind_of_name(job.output)
    if new not in (old, job.kind):
        return f"a cleaned file keeps its format, so it cannot be named {job.output.name}"
    return None


def _obstacle(path: Path, owner: Path | None, inputs: set[Identity], overwrite: bool) -> str | None:
    if owner:
        return f"{path} would clash with an output of {owner}"
    if not os.path.lexists(path):
        above = next(filter(os.path.lexists, path.parents))
        return None if above.is_dir() else f"cannot write {path}: {above} is not a folder"
    if _identity(path) in inputs:
        return f"{path} is among the inputs, which are never overwritten"
    if path.is_dir():
        return f"{path} is a folder"
    return None if overwrite else in_the_way(path)


def in_the_way(path: Path) -> str:
    return f"{path} exists: pass --overwrite to replace it"


def _identity(path: Path) -> Identity | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
