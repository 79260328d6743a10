"""Measure one row, in a process of its own."""

import os
import sys
import tempfile
from pathlib import Path

import torch

from patchwash.models.detectors.load_detector import load_detector
from patchwash.models.hardware import pick_device
from patchwash.models.load import load_classifier
from timed.clock import now, seconds, seconds_up_to, typical
from timed.job import SETTING
from timed.passes import bare_seconds, counting
from timed.processes import watched

PATIENCE = 4  #: a peer is stopped when it has taken this many times as long as we did
_WARM_UP_SECONDS = 0.5


def measure(row):
    """A dict that JSON can hold. Lists have an entry for each size."""
    with tempfile.TemporaryDirectory() as folder:
        SETTING.outputs, log = Path(folder), Path(folder, "log")
        try:
            return {"row": row.label} | watched(lambda peak: _in_child(row, peak, log))
        except ChildProcessError as error:
            said = log.read_text(errors="replace").strip().splitlines()[-12:]
            print(f"{row.label}: {error}", *said, sep="\n  ", file=sys.stderr)
            return {"row": row.label, "failure": str(error)}


class _Loading:
    """Adds up the time for which a command loads the user's models."""

    def __init__(self):
        self.seconds = 0

    def watch(self, loader):
        def load(*arguments):
            before, started = self.seconds, now()  # one loader may call the other
            model = loader(*arguments)
            self.seconds = before + now() - started
            return model

        for name, module in list(sys.modules.items()):
            if name.startswith("patchwash.") and vars(module).get(loader.__name__) is loader:
                setattr(module, loader.__name__, load)


def _in_child(row, peak, log):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    SETTING.device = str(pick_device(SETTING.device))
    torch.manual_seed(0)
    loading, jobs, counts, times, peaks = _Loading(), [], [], [], []
    if row.name.startswith("patchwash "):
        loading.watch(load_classifier)
        loading.watch(load_detector)

    def work():
        loading.seconds = 0
        with counting(jobs[-1].nets) as counts[-1]:
            return seconds(jobs[-1].run) - loading.seconds

    for size in row.sizes:
        jobs.append(row.make(size))
        counts.append({})
        peak()
        if not times:
            first = seconds(jobs[0].run)
        times.append(typical(work))
        peaks.append(peak())
    return {
        "start_up": max(0, first - times[0]),
        "seconds": times,
        "peak_bytes": peaks,
        "passes": [
            sum(getattr(each, way) for each in counts[-1].values())
            for way in ("forward", "backward")
        ],
        **_fastest_peer(jobs, PATIENCE * times[-1]),
        "bare_seconds": _bare(jobs, counts),
    }


def _bare(jobs, counts):
    prices, bare = {}, []
    if jobs[0].plain:
        jobs[0].plain()
    for job, counted in reversed(list(zip(jobs, counts, strict=True))):
        plain = typical(lambda job=job: seconds(job.plain)) if job.plain else 0
        bare.insert(0, plain + bare_seconds(counted, prices))
    return bare


def _fastest_peer(jobs, limit):
    """On the large input, after a run on the small one. The peers are set up for a CPU."""
    found = {}
    for name, peer in jobs[-1].peers.items() if SETTING.device == "cpu" else ():
        seconds_up_to(_WARM_UP_SECONDS, jobs[0].peers[name])
        taken = typical(lambda peer=peer, limit=limit: seconds_up_to(limit, peer))
        if not found or taken < limit:
            found, limit = {"peer": name, "peer_seconds": taken, "stopped": taken >= limit}, taken
    return found
