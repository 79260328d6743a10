"""Which files may start, so that many large pictures take no more memory than one does."""

from collections import deque
from collections.abc import Iterable, Sequence

from patchwash.clean.plan import Job

#: The worst formats need 3 GB for these.
PIXELS_AT_ONCE = 100_000_000
_CHUNK_FILES = 16
_CHUNK_BYTES = 1_000_000


def has_room(job: Job, running: Iterable[int], most_pixels: int | None) -> bool:
    """Beside pictures of the `running` sizes. One that is larger than the room runs alone."""
    if most_pixels is None:
        return True
    taken = sum(running)
    return not taken or taken + job.pixels <= most_pixels


def take_batch(
    queue: deque[Job], workers: int, running: Sequence[int] = (), most_pixels: int | None = None
) -> list[Job]:
    """For one worker. Small files go several at a time, but fewer towards the end."""
    jobs: list[Job] = []
    most = min(_CHUNK_FILES, 1 + len(queue) // (4 * workers))
    while queue and len(jobs) < most and sum(job.size for job in jobs) < _CHUNK_BYTES:
        if not has_room(queue[0], running, most_pixels):
            break
        jobs.append(queue.popleft())
    return jobs
