"""Signs that a JPEG has lost picture data. Decoders make up the rest, and at most warn."""

import re

Segments = list[tuple[int, bytes]]

_LOSS = re.compile(r"(?i)premature end|bad (huffman|arithmetic) code|instead of RST")
_SPARE = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MOST_STRAY = 32  # cameras leave a few bytes before a marker, and pad the end with few values
_HOLE = bytes(256)


def warning_means_loss(warning: str, segments: Segments, scans: memoryview) -> bool:
    """Damaged codes often fill the picture early, which leaves true picture data over."""
    if not (found := _SPARE.search(warning)):
        return bool(_LOSS.search(warning))
    spare = int(found[1])
    padded = found[2] == "d9" and len(set(scans[-2 - spare : -2])) <= 16
    zeroed = spare > 16 and _HOLE in bytes(scans[:-spare])
    return zeroed or (spare > _MOST_STRAY and not padded) or _lacks_scans(segments)


def has_hole(segments: Segments, data: bytes, start: int) -> bool:
    """Zeros are valid codes, so a decoder may get through a stretch of them without a word.

    Where they spell a coefficient again and again, and not a flat block, no picture gave them.
    """
    scans = [body for marker, body in segments if marker == 0xDA]
    if len(scans) > 1 or (at := data.find(_HOLE, start)) < 0:
        return False
    is_padding = data[at:].lstrip(b"\0").startswith(b"\xff")
    table = b"".join(body for marker, body in segments if marker == 0xC4)
    while len(table) > 17 and table[0] != 0x10 | scans[0][2] & 15:  # the first channel's AC codes
        table = table[17 + sum(table[1:17]) :]
    return not is_padding and len(table) > 17 and table[17] & 15 > 0


def _lacks_scans(segments: Segments) -> bool:
    """Whether progressive scans stop short of the last bit of each channel's 64 coefficients."""
    scans = [body for marker, body in segments if marker == 0xDA]
    finished = sum(s[0] * (s[-2] - s[-3] + 1) for s in scans if not s[-1] & 15)
    return any(finished < 64 * body[5] for marker, body in segments if marker in (0xC2, 0xCA))
