"""Let Ray's workers fill an audit's journal."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from patchwash.audit.parts import Work
from patchwash.audit.report import Report
from patchwash.audit.request import Progress
from patchwash.cluster.connect import LOCAL
from patchwash.cluster.crew import LOST, Brief, count_cores, crew_at
from patchwash.errors import PatchwashError
from patchwash.models.hardware import pick_device
from patchwash.version import __version__

#: Loads the models onto a device, and returns `run_audit` with its arguments filled in.
Loader = Callable[[torch.device], Callable[..., Report]]


def audit_on_ray(address: str, load: Loader, device: torch.device, on_progress: Progress) -> Report:
    gpu = device.type == "cuda"

    def spread(work: Work) -> None:
        assert work.journal.folder, "workers hand in their results through the output folder"
        build = partial(_build, load, device.type, (__version__, work.identity), work.keys)
        # The number of threads decides how sums are rounded, and an attack magnifies that.
        brief = Brief(build, work.journal.folder / "shared", torch.get_num_threads(), gpu)
        if address == LOCAL and not gpu and 1 < brief.threads > count_cores() // 2:
            warnings.warn(
                f"there is room for one worker of {brief.threads} threads: "
                "OMP_NUM_THREADS=1 gives a worker per core",
                stacklevel=1,
            )
        with crew_at(address, brief, None) as crew:
            for label, parts in work.stages():
                on_progress(0, len(parts), label)
                for done, (_, finished) in enumerate(crew.map([[part] for part in parts]), 1):
                    if not finished:
                        raise PatchwashError(f"a part of the audit failed, as {LOST}")
                    on_progress(done, len(parts), label)

    return load(device)(on_progress=on_progress, on_prepared=spread)


class _Prepared(Exception):
    """Ends a worker's own audit where the long work would begin."""


def _stop(work: Work) -> None:
    raise _Prepared(work)


def _build(
    load: Loader, device: str, identity: tuple[str, str], keys: tuple[str, ...]
) -> Callable[[Any], bool]:
    """`device` has no number, since Ray shows each worker one GPU of its choice."""
    try:
        load(pick_device(device))(on_prepared=_stop)
    except _Prepared as prepared:
        (work,) = prepared.args
    if (__version__, work.identity) != identity:
        raise PatchwashError("a Ray worker has other weights or data, or another patchwash")

    def compute(part: Any) -> bool:
        work.compute(part, keys)
        return True

    return compute
