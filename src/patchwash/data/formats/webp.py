"""WebP, still or animated: new bitstreams among the original's chunks."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any

import imagecodecs
import numpy as np
from PIL import ImageSequence
from PIL.WebPImagePlugin import WebPImageFile

from patchwash.data.formats import metadata
from patchwash.data.formats.picture import Picture, save, to_pillow
from patchwash.data.frame import MAX_MOVING_PIXELS, TRUNCATED, Frame, check_size
from patchwash.errors import PatchwashError

_BITSTREAM = (b"ALPH", b"VP8 ", b"VP8L")
_HAS_ALPHA = 0x10
_LARGE = 16_000_000  # past this, the encoder's better methods need too much memory


class Webp(Picture):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        end = 8 + int.from_bytes(data[4:8], "little")
        if end > len(data):
            raise PatchwashError(TRUNCATED)
        chunks = list(_split(data[12:end]))
        self.named = {name: body for name, body in chunks if name not in _BITSTREAM}
        self.animation = [body for name, body in chunks if name == b"ANMF"]
        inner = [name for body in self.animation for name, _ in _split(body[16:])]
        self.lossless = b"VP8L" in (*dict(chunks), *inner)
        if data[12:16] == b"VP8X":
            check_size(*(int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27)))
        elif data[12:16] == b"VP8L":
            sides = int.from_bytes(data[21:25], "little")
            check_size((sides & 0x3FFF) + 1, (sides >> 14 & 0x3FFF) + 1)
        else:
            check_size(*(int.from_bytes(data[at : at + 2], "little") & 0x3FFF for at in (26, 28)))

    def frames(self) -> Iterator[Frame]:
        orientation = metadata.read_orientation(self.named.get(b"EXIF"), self.named.get(b"XMP "))
        if self.animation:
            animation = WebPImageFile(BytesIO(self.data))
            check_size(*animation.size, MAX_MOVING_PIXELS)
            for image in ImageSequence.Iterator(animation):
                yield Frame(np.array(image), orientation)
        else:  # Pillow would hold four copies of the pixels
            yield Frame(imagecodecs.webp_decode(self.data), orientation)

    def encode(self, frames: list[Frame]) -> bytes:
        # For lossless files, quality is the effort spent on compression.
        quality = 25 if self.lossless else self.lossy_quality(frames)
        del self.data  # the lossless encoder needs the room
        streams = [self._compress(frame.samples, quality) for frame in frames]
        if self.animation:
            # Each frame covers the canvas and replaces it, for as long as the original showed.
            whole = bytes(6) + self.named[b"VP8X"][4:10]
            pairs = zip(self.animation, streams, strict=True)
            streams = [_chunk(b"ANMF", whole + old[12:15] + b"\2" + new) for old, new in pairs]
            if frames[0].samples.shape[2] == 4:  # opaque frames may have left the canvas clear
                flags, rest = self.named[b"VP8X"][0], self.named[b"VP8X"][1:]
                self.named[b"VP8X"] = bytes([flags | _HAS_ALPHA]) + rest
        if b"VP8X" in self.named:
            before = [_chunk(n, self.named.get(n, b"")) for n in (b"VP8X", b"ICCP", b"ANIM")]
            exif = _chunk(b"EXIF", metadata.scrub_exif(self.named.get(b"EXIF", b"")))
            xmp = _chunk(b"XMP ", metadata.scrub_xmp(self.named.get(b"XMP ", b"")))
            streams = [*before, *streams, exif, xmp]
        return _chunk(b"RIFF", b"".join([b"WEBP", *streams]))

    def _compress(self, samples: np.ndarray, quality: int) -> bytes:
        method = 0 if self.lossless and samples[:, :, 0].size > _LARGE else 2
        options: dict[str, Any] = {"lossless": self.lossless, "method": method}
        if samples.shape[2] == 4:  # only Pillow can keep the colour under transparent pixels
            data = save(to_pillow(samples), "WEBP", quality=quality, exact=True, **options)
        else:
            data = bytes(imagecodecs.webp_encode(samples, quality, **options))
        return b"".join(
            _chunk(name, body) for name, body in _split(data[12:]) if name in _BITSTREAM
        )


def _split(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start + 8 <= len(data):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        yield data[start : start + 4], data[start + 8 : start + 8 + size]
        start += 8 + size + size % 2


def _chunk(name: bytes, body: bytes) -> bytes:
    return body and name + len(body).to_bytes(4, "little") + body + bytes(len(body) % 2)
