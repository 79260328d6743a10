"""Seconds by the wall, or of CPU time in this process and the workers that it has waited for."""

import resource
import signal
import statistics
import time

from timed.job import SETTING, finished

_ENOUGH_SECONDS, _MOST_RUNS = 0.25, 9


class TooSlow(BaseException):
    """Not an Exception, which a peer might swallow."""


def now():
    finished()
    if not SETTING.cpu_time:
        return time.perf_counter()
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds(function):
    started = now()
    function()
    return now() - started


def typical(measure, most_runs=_MOST_RUNS):
    """The median of what `measure` returns. Only quick work is repeated."""
    times = [measure()]
    while sum(times) < _ENOUGH_SECONDS and len(times) < most_runs:
        times.append(measure())
    return statistics.median(times)


def seconds_up_to(limit, function):
    """`function` is stopped at `limit`, which is then the answer."""

    def stop(*_):
        raise TooSlow

    timer, alarm = (
        (signal.ITIMER_PROF, signal.SIGPROF)
        if SETTING.cpu_time
        else (signal.ITIMER_REAL, signal.SIGALRM)
    )
    signal.signal(alarm, stop)
    try:
        signal.setitimer(timer, limit)
        return min(limit, seconds(function))
    except TooSlow:
        return limit
    finally:
        signal.setitimer(timer, 0)
