"""The nested boxes of AVIF, HEIF, MP4 and QuickTime files."""

from collections.abc import Iterator
from typing import BinaryIO

from patchwash.data.frame import TRUNCATED
from patchwash.errors import PatchwashError

_ESSENTIAL = (b"meta", b"moov", b"moof", b"mdat")
_PARENTS = {b"meta": 4, b"iprp": 0, b"ipco": 0}  # and the bytes before their first child


def check_boxes(file: BinaryIO) -> None:
    size = file.seek(0, 2)
    if any(name in _ESSENTIAL and body.stop > size for name, body in _children(file, 0, size)):
        raise PatchwashError(TRUNCATED)


def find_boxes(file: BinaryIO, wanted: bytes, within: slice | None = None) -> Iterator[slice]:
    """Where the bodies of such boxes lie, at the top or among a picture's properties."""
    within = within or slice(0, file.seek(0, 2))
    for name, body in _children(file, within.start, within.stop):
        if name == wanted:
            yield body
        elif name in _PARENTS:
            yield from find_boxes(file, wanted, slice(body.start + _PARENTS[name], body.stop))


def _children(file: BinaryIO, start: int, end: int) -> Iterator[tuple[bytes, slice]]:
    while start + 8 <= end:
        file.seek(start)
        head = file.read(16)
        size, body = int.from_bytes(head[:4]) or end - start, start + 8
        if size == 1:
            size, body = int.from_bytes(head[8:]), start + 16
        yield head[4:8], slice(body, start + size)
        start += max(size, 8)
