"""Signs that a video file is cut short, or has a blank stretch."""

from typing import BinaryIO

from patchwash.data.formats.boxes import check_boxes
from patchwash.data.frame import TRUNCATED
from patchwash.errors import PatchwashError

_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_GAP = "part of the file is blank or damaged, as after a stopped download"


def check_whole(file: BinaryIO, kind: str) -> None:
    """FFmpeg plays what is left of a cut file without a word, so compare the stated lengths."""
    head, size = file.read(4096), file.seek(0, 2)
    whole = True
    if kind in ("mp4", "mov", "3gp"):
        check_boxes(file)
    elif kind in ("matroska", "webm"):
        whole = _matroska_is_whole(file, size)
    elif kind == "avi":
        whole = _avi_is_whole(file, size)
    elif kind == "asf" and (at := head.find(b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11")) > 0:
        whole = int.from_bytes(head[at + 40 : at + 48], "little") <= size
    elif kind == "mpegts":
        whole = size % (188 if head[:377:188] == b"GGG" else 192) == 0
    elif kind == "flv":  # each tag ends with its own length
        file.seek(size - 4)
        length = int.from_bytes(file.read(4))
        file.seek(max(0, size - 3 - length))
        whole = int.from_bytes(file.read(3)) + 11 == length
    if not whole:
        raise PatchwashError(TRUNCATED)


def _matroska_is_whole(file: BinaryIO, size: int) -> bool:
    """Step from block to block: FFmpeg would skip a stretch of zeros, and the frames in it."""
    at, end = 0, size
    while at < end:
        file.seek(at)
        head = file.read(18).ljust(18, b"\xff")
        name = head[: 9 - head[0].bit_length()]
        width = 9 - head[len(name)].bit_length()
        if len(name) > 4 or width > 8:
            raise PatchwashError(_GAP)
        unknown = (1 << 7 * width) - 1  # what a live recording states
        length = int.from_bytes(head[len(name) :][:width]) & unknown
        at += len(name) + width
        if name == _SEGMENT and length != unknown and (end := at + length) > size:
            return False
        if name not in (_SEGMENT, _CLUSTER):
            at += length
    return True


def _avi_is_whole(file: BinaryIO, size: int) -> bool:
    """Step from chunk to chunk likewise. A file of over 1 GB is several RIFFs in a row."""
    at = end = 0
    while at + 8 <= size:
        file.seek(at)
        head = file.read(12)
        length = int.from_bytes(head[4:8], "little")
        if head.startswith(b"RIFF"):
            end = size if length in (0, 0xFFFFFFFF) else at + 8 + length  # live, or stated
        elif at + 8 > end:  # a recorder's padding
            break
        elif head.startswith(bytes(4)):
            raise PatchwashError(_GAP)
        enter = head.startswith(b"RIFF") or head[:4] + head[8:] in (b"LISTmovi", b"LISTrec ")
        at += 12 if enter else 8 + length + length % 2
    return end <= size
