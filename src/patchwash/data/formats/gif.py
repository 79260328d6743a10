"""GIF. Frames are examined as they are shown, each drawn over those before it."""

import struct
from collections.abc import Iterator
from io import BytesIO

import numpy as np
from PIL import GifImagePlugin, ImageSequence

from patchwash.data.formats import metadata
from patchwash.data.formats.picture import Picture, save, to_pillow
from patchwash.data.frame import (
    MAX_MOVING_PIXELS,
    TRUNCATED,
    Frame,
    check_size,
    nearest,
    rgba_palette,
)
from patchwash.errors import PatchwashError

_KEPT = (b"NETSCAPE2.0", b"ICCRGBG1012", b"XMP DataXMP")


class Gif(Picture):
    def __init__(self, data: bytes) -> None:
        self.extensions = bytearray()
        try:
            check_size(*struct.unpack_from("<HH", data, 6))
            start = 13 + _table_bytes(data[10])
            while data[start] != ord(";"):
                end = start + 1
                if data[start] in b"!,":
                    end += 1 if data[start] == ord("!") else 10 + _table_bytes(data[start + 9])
                    while data[end]:
                        end += data[end] + 1
                    end += 1
                if data.startswith(b"!\xfe", start) or data.startswith(_KEPT, start + 3):
                    self.extensions += metadata.scrub_xmp(data[start:end])
                start = end
        except (IndexError, struct.error):
            raise PatchwashError(TRUNCATED) from None
        self.image = GifImagePlugin.GifImageFile(BytesIO(data))
        check_size(*self.image.size)
        self.durations: list[int] = []

    def frames(self) -> Iterator[Frame]:
        if not self.image.is_animated:
            table = bytes(self.image.getpalette() or np.arange(256, dtype=np.uint8).repeat(3))
            clear = self.image.info.get("transparency")
            alpha = b"" if clear is None else b"\xff" * clear + b"\0"
            yield Frame(np.array(self.image), palette=rgba_palette(table, alpha))
            return
        for image in ImageSequence.Iterator(self.image):
            check_size(*image.size, MAX_MOVING_PIXELS)
            self.durations.append(image.info.get("duration", 0))
            # With a palette of its own in each frame, more than 256 colours can be on show.
            packed = np.asarray(image.convert("RGBA")).view("<u4")
            colours = np.unique(packed)  # its own indices would take 30 bytes a pixel
            indices = np.searchsorted(colours, packed).astype(np.min_scalar_type(len(colours)))
            yield Frame(indices, palette=_unpack(colours))

    def encode(self, frames: list[Frame]) -> bytes:
        if len(frames) == 1:
            self.image.frombytes(frames[0].samples.tobytes())
            still = save(self.image, "GIF", optimize=False, loop=None, comment=b"")
            start = 13 + _table_bytes(still[10])
            return b"GIF89a" + still[6:start] + self.extensions + still[start:]
        header = b"GIF89a" + struct.pack("<HH3x", *self.image.size)
        return b"".join([header, self.extensions, *self._draw(frames), b";"])

    def _draw(self, frames: list[Frame]) -> Iterator[bytes]:
        see_through = any((_packed(frame) == 0).any() for frame in frames)
        shown = np.zeros(frames[0].samples.shape[:2], "<u4")
        painted = np.zeros(shown.shape, bool)
        for number, (frame, duration) in enumerate(zip(frames, self.durations, strict=True)):
            target = _packed(frame)
            if frame.painted is not None:
                painted |= frame.painted > 0
            drawn, keyed = target != shown, True
            if not see_through and len(np.unique(target)) <= 256:
                drawn, keyed = np.ones_like(drawn), False
            colours, indices = _choose(target[drawn], painted[drawn], 256 - keyed)
            shown[drawn] = colours[indices]
            plane = np.full(shown.shape, min(len(colours), 255), np.uint8)
            plane[drawn] = indices
            image = to_pillow(plane[:, :, None], "P")
            image.putpalette(_unpack(colours)[:, :3].tobytes() + bytes(3 * keyed))
            # A pixel turns transparent again only if the whole frame is wiped first.
            wipe = see_through and shown[_packed(frames[(number + 1) % len(frames)]) == 0].any()
            yield from GifImagePlugin.getdata(
                image,
                (0, 0),
                duration=duration,
                disposal=2 if wipe else 1,
                include_color_table=True,
                **({"transparency": len(colours)} if keyed else {}),
            )
            if wipe:
                shown[:] = 0


def _choose(wanted: np.ndarray, painted: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """A palette and indices into it. Only pixels that were painted over may change colour."""
    colours, indices = np.unique(wanted, return_inverse=True)
    if len(colours) <= room:
        return colours, indices
    needed = np.bincount(indices[~painted], minlength=len(colours)) > 0
    if needed.sum() > room:
        raise PatchwashError("a frame has more colours than a GIF frame can hold")
    chosen = colours[np.lexsort((np.bincount(indices), needed))[-room:]]
    return chosen, nearest(_unpack(chosen), _unpack(colours))[indices]


def _packed(frame: Frame) -> np.ndarray:
    """One number per pixel: RGBA, or 0 for transparent."""
    assert frame.palette is not None
    colours = frame.palette.view("<u4")[:, 0] * (frame.palette[:, 3] > 0)
    return colours[frame.samples[:, :, 0]]


def _unpack(colours: np.ndarray) -> np.ndarray:
    return colours.view(np.uint8).reshape(-1, 4)


def _table_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
