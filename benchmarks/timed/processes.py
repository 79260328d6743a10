"""Run work in a fork, and watch the resident memory of it and all its workers. Linux only."""

import multiprocessing
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

CAP_BYTES = 4 * 10**9
_EVERY = 0.05  # seconds

FORK = multiprocessing.get_context("fork")


def _bytes(pid, file, field):
    with suppress(OSError, TypeError):  # it may have ended
        return 1024 * int(
            re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1]
        )
    return 0


def _descendants(pid):
    children = []
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            children += map(int, (task / "children").read_text().split())
    return [each for child in children for each in (child, *_descendants(child))]


def resident(pid):
    """Its own exact peak or, if that is more, what it holds now with its workers' shares."""
    workers = sum(_bytes(each, "smaps_rollup", "Pss") for each in _descendants(pid))
    return max(_bytes(pid, "status", "VmHWM"), _bytes(pid, "status", "VmRSS") + workers)


def watched(work, cap=CAP_BYTES):
    """Returns `work(peak)`, where `peak()` gives the most bytes since it was last called.

    Raises ChildProcessError if the fork dies, or is killed for passing `cap`.
    """
    near, far = FORK.Pipe()

    def peak():
        far.send(None)
        most = far.recv()
        Path("/proc/self/clear_refs").write_text("5")  # starts VmHWM anew
        return most

    child, most = FORK.Process(target=lambda: far.send([work(peak)])), 0
    child.start()
    far.close()
    try:
        while True:
            asked = near.poll(_EVERY)
            if (most := max(most, resident(child.pid))) > cap:
                raise ChildProcessError(f"{most / 1e9:.2f} GB is over the cap of {cap / 1e9:g} GB")
            if asked and (answer := near.recv()):
                return answer[0]
            if asked:
                near.send(most)
                most = 0
    except EOFError:
        child.join()
        raise ChildProcessError(f"it ended with status {child.exitcode}") from None
    finally:
        for pid in _descendants(child.pid) if child.is_alive() else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        child.kill()
        child.join()
