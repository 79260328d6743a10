"""PNG and APNG at every depth: new pixel data under the original's chunks."""

import logging
import struct
import zlib
from collections.abc import Iterable, Iterator

import imagecodecs
import numpy as np

from patchwash.data.formats import metadata
from patchwash.data.formats.picture import Picture
from patchwash.data.frame import (
    MAX_MOVING_PIXELS,
    TRUNCATED,
    Frame,
    check_size,
    pack_rows,
    rgba_palette,
)
from patchwash.errors import PatchwashError

Chunk = tuple[bytes, bytes]

_HEADER = struct.Struct(">IIBBBBB")
_CONTROL = struct.Struct(">IIIIIHHBB")
_OF_COLOUR_TYPE = (b"PLTE", b"tRNS", b"bKGD", b"sBIT", b"hIST")
# Private chunks are dropped: editors keep layers and previews in them.
_KEPT = (
    *_OF_COLOUR_TYPE,
    *(b"acTL", b"cHRM", b"cICP", b"cLLI", b"gAMA", b"iCCP", b"mDCV", b"sRGB"),
    *(b"oFFs", b"pCAL", b"pHYs", b"sCAL", b"sPLT", b"sTER", b"tIME"),
)
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_RAW_PROFILE = b"Raw profile type "  # ImageMagick's way to store EXIF and more, as hex
_MAX_TEXT = 64 << 20
_LEVEL = 4  # a few percent larger than zlib's default, in half the time

# libpng says this of every interlaced file, and then reads it correctly.
logging.getLogger("imagecodecs").addFilter(
    lambda record: "Interlace handling" not in record.getMessage()
)


class Png(Picture):
    def __init__(self, data: bytes) -> None:
        self.chunks: list[Chunk] = []
        self.controls: list[bytes | None] = []  # None marks a picture outside the animation
        self.streams: list[list[bytes]] = []
        animated, room = False, len(data) + _MAX_TEXT
        for name, body in _split(data):
            animated |= name == b"acTL"
            if name == b"IHDR":
                self.width, self.height, self.depth, self.type, *self.rest = _HEADER.unpack(body)
                check_size(self.width, self.height)
            elif name == b"fcTL" and animated:
                self.controls.append(body)
                self.streams.append([])
            elif name == b"IDAT" and not self.streams:
                self.controls.append(None)
                self.streams.append([body])
            elif name == b"IDAT" or (name == b"fdAT" and animated):
                self.streams[-1].append(body if name == b"IDAT" else body[4:])
            elif chunk := _scrub(name, body):
                if (room := room - len(chunk[1])) < 0:
                    raise PatchwashError(f"its text unpacks to over {_MAX_TEXT >> 20} MB")
                self.chunks.append(chunk)
        if not self.streams or data[12:16] != b"IHDR":
            raise PatchwashError("the PNG holds no picture")
        self.named = dict(self.chunks)
        xmp = b"".join(body for _, body in self.chunks if body.startswith(b"XML:com.adobe.xmp"))
        self.orientation = metadata.read_orientation(self.named.get(b"eXIf"), xmp)
        # Frames that blend need real alpha, which a palette or a colour key cannot hold.
        self.expanded = animated and b"tRNS" in self.named

    def frames(self) -> Iterator[Frame]:
        canvas = None
        for control, stream in zip(self.controls, self.streams, strict=True):
            if control is None:
                yield self._frame(self._decode(stream, self.width, self.height))
                continue
            _, width, height, left, top, _, _, dispose, blend = _CONTROL.unpack(control)
            if left + width > self.width or top + height > self.height:
                raise PatchwashError("a frame lies outside the picture")
            check_size(self.width, self.height, MAX_MOVING_PIXELS)
            part = self._decode(stream, width, height)
            if canvas is None:
                canvas = np.zeros((self.height, self.width, part.shape[2]), part.dtype)
            shown, box = canvas.copy(), np.s_[top : top + height, left : left + width]
            shown[box] = _over(part, shown[box]) if blend and part.shape[2] % 2 == 0 else part
            if dispose != 2:
                canvas[box] = 0 if dispose else shown[box]
            yield self._frame(shown)

    def _decode(self, stream: list[bytes], width: int, height: int) -> np.ndarray:
        # Read as grey and without tRNS, palette indices and keyed colours come out as stored.
        type = 0 if self.type == 3 and not self.expanded else self.type
        chunks = [(b"IHDR", _HEADER.pack(width, height, self.depth, type, *self.rest))]
        chunks += [
            (n, self.named[n]) for n in (b"PLTE", b"tRNS") if self.expanded and n in self.named
        ]
        chunks += [(b"IDAT", part) for part in stream]
        samples = imagecodecs.png_decode(_join(chunks)).reshape(height, width, -1)
        return samples >> (8 - self.depth) if self.depth < 8 and not self.expanded else samples

    def _frame(self, samples: np.ndarray) -> Frame:
        orientation, alpha = self.orientation, self.named.get(b"tRNS", b"")
        if self.expanded:
            return Frame(samples, orientation)
        if self.type == 3:
            if b"PLTE" not in self.named:
                raise PatchwashError("the PNG lacks its palette")
            palette = rgba_palette(self.named[b"PLTE"], alpha)[: 1 << self.depth]
            return Frame(samples, orientation, palette=palette)
        key = np.frombuffer(alpha, ">u2") if alpha and self.type in (0, 2) else None
        return Frame(samples, orientation, bits=self.depth, key=key)

    def encode(self, frames: list[Frame]) -> bytes:
        depth, type, kept = self.depth, self.type, self.chunks
        if self.expanded:
            depth, type = max(8, depth), 6 if type & 2 else 4
            kept = [chunk for chunk in kept if chunk[0] not in _OF_COLOUR_TYPE]
        chunks = [(b"IHDR", _HEADER.pack(self.width, self.height, depth, type, 0, 0, 0)), *kept]
        number = 0
        for frame, control in zip(frames, self.controls, strict=True):
            if control is not None:  # every frame is written whole, with its own delay
                whole = struct.pack(">III8x", number, self.width, self.height)
                chunks.append((b"fcTL", whole + control[20:24] + b"\0\0"))
                number += 1
            for part in _compress(frame.samples, depth, filtered=depth >= 8 and type != 3):
                if frame is frames[0]:
                    chunks.append((b"IDAT", part))
                else:
                    chunks.append((b"fdAT", number.to_bytes(4) + part))
                    number += 1
        return _join(chunks)


def _compress(samples: np.ndarray, depth: int, filtered: bool) -> list[bytes]:
    if filtered:
        data = bytes(imagecodecs.png_encode(samples, _LEVEL))
        return [body for name, body in _split(data) if name == b"IDAT"]
    rows = pack_rows(samples, depth) if depth < 8 else samples[:, :, 0]
    return [zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes())]


def _over(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    white = np.float32(np.iinfo(top.dtype).max)
    front = top[:, :, -1:] / white
    back = bottom[:, :, -1:] / white * (1 - front)
    colour = (top[:, :, :-1] * front + bottom[:, :, :-1] * back) / np.maximum(front + back, 1e-9)
    blend = np.dstack([colour, (front + back) * white]).round().astype(top.dtype)
    return np.where(front > 0, blend, bottom)


def _scrub(name: bytes, body: bytes) -> Chunk | None:
    if name == b"eXIf":
        return (name, exif) if (exif := metadata.scrub_exif(body)) else None
    if name not in _TEXT:
        return (name, body) if name in _KEPT else None
    keyword, _, text = body.partition(b"\0")
    if keyword != b"XML:com.adobe.xmp" and not keyword.startswith(_RAW_PROFILE):
        return name, body
    compressed = name == b"zTXt" or (name == b"iTXt" and text[:1] == b"\1")
    text = text[2:].split(b"\0", 2)[-1] if name == b"iTXt" else text[compressed:]
    try:
        text = zlib.decompressobj().decompress(text, _MAX_TEXT) if compressed else text
        if not keyword.startswith(_RAW_PROFILE):
            return b"iTXt", keyword + bytes(5) + metadata.scrub_xmp(text)
        content = bytes.fromhex(text.split(b"\n", 3)[-1].decode())
    except (zlib.error, ValueError):
        return None
    profile = keyword.removeprefix(_RAW_PROFILE).lower()
    if profile == b"exif" or content.startswith(metadata.EXIF_PREFIX):
        return _scrub(b"eXIf", content.removeprefix(metadata.EXIF_PREFIX))
    if profile == b"xmp":
        return _scrub(b"tEXt", b"XML:com.adobe.xmp\0" + content)
    if profile not in (b"iptc", b"8bim", b"icc", b"icm"):
        return None
    content = metadata.scrub_photoshop(content) if content.startswith(b"8BIM") else content
    return b"tEXt", keyword + b"\0\n%s\n%8d\n%s\n" % (profile, len(content), content.hex().encode())


def _split(data: bytes) -> Iterator[Chunk]:
    start = 8
    while (end := start + 12 + int.from_bytes(data[start : start + 4])) <= len(data):
        name, body = data[start + 4 : start + 8], data[start + 8 : end - 4]
        if name == b"IEND":
            return
        if _checksum(name, body) != data[end - 4 : end]:
            raise PatchwashError(f"the PNG's {name.decode('latin-1')} chunk is damaged")
        yield name, body
        start = end
    raise PatchwashError(TRUNCATED)


def _join(chunks: Iterable[Chunk]) -> bytes:
    parts = [b"\x89PNG\r\n\x1a\n"]
    for name, body in (*chunks, (b"IEND", b"")):
        parts += [len(body).to_bytes(4), name, body, _checksum(name, body)]
    return b"".join(parts)


def _checksum(name: bytes, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(name)).to_bytes(4)
