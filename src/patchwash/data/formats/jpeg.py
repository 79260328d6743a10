"""JPEG and MPO: new scans with the original's tables, under the original's metadata."""

import re
import struct
from collections.abc import Iterator
from io import BytesIO
from itertools import takewhile

import imagecodecs
import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from patchwash.data.formats import metadata
from patchwash.data.formats.directories import Layout
from patchwash.data.formats.jpeg_damage import has_hole, warning_means_loss
from patchwash.data.formats.picture import Picture, save, to_pillow
from patchwash.data.frame import TRUNCATED, Frame, check_size
from patchwash.errors import PatchwashError

_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd7\xff]")
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_PHOTOSHOP = b"Photoshop 3.0\0"
_AUXILIARY = re.compile(rb"hdrgm:|AuxiliaryImageType|iso:ts:21496")  # gain maps, depth, mattes
_START_OF_FRAME = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PAYLOADS = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # segments that the decoder has no use for
_MOST_SCANS = 500  # each is a pass over the whole picture, for a few bytes of the file


class Jpeg(Picture):
    def __init__(self, data: bytes) -> None:
        first = _Stream(data, 0)
        self.streams = [first]
        self.attributes = [0x20030000]
        if index := first.find(0xE2, b"MPF\0"):
            layout = Layout(index)
            entries = layout.read(index).get(0xB002, (7, b""))[1]
            assert isinstance(entries, bytes)
            base, unread = data.index(b"MPF\0" + index) + 4, len(data)
            for kind, _, offset in struct.iter_unpack(layout.order + "III4x", entries):
                if offset == 0:
                    self.attributes[0] = kind & 0x20FFFFFF
                # Editors often drop the further pictures and leave their index behind.
                elif kind >> 16 & 0xFF != 1 and data.startswith(b"\xff\xd8", base + offset):
                    stream = _Stream(data, base + offset)
                    if (unread := unread - len(stream.data)) < 0:
                        raise PatchwashError("the JPEG's index lists the same picture many times")
                    if not any(_AUXILIARY.search(body) for _, body in stream.segments):
                        self.streams.append(stream)
                        self.attributes.append(kind & 0x20FFFFFF)
                elif kind >> 16 & 0xFF == 2:
                    raise PatchwashError(TRUNCATED)

    def frames(self) -> Iterator[Frame]:
        return (stream.decode() for stream in self.streams)

    def encode(self, frames: list[Frame]) -> bytes:
        pairs = zip(self.streams, frames, strict=True)
        (head, scans), *others = [(s.scrubbed_head(), s.encode(frame)) for s, frame in pairs]
        if not others:
            return head + scans
        rest = [b"".join(parts) for parts in others]
        # The index: three tags, then each picture's kind, size and offset from the index.
        count = len(frames)
        index = b"MM\0*" + struct.pack(">IHHHI4s", 8, 3, 0xB000, 7, 4, b"0100")
        index += struct.pack(">HHIIHHIII", 0xB001, 4, 1, count, 0xB002, 7, 16 * count, 50, 0)
        offset = len(index) + 16 * count + len(scans)
        index += struct.pack(">III4x", self.attributes[0], len(head) + 8 + offset, 0)
        for kind, stream in zip(self.attributes[1:], rest, strict=True):
            index += struct.pack(">III4x", kind, len(stream), offset)
            offset += len(stream)
        return b"".join([head, _segment(0xE2, b"MPF\0" + index), scans, *rest])


class _Stream:
    """One picture, from its start marker to its end marker."""

    def __init__(self, data: bytes, start: int) -> None:
        self.segments: list[tuple[int, bytes]] = []
        position, self.first_scan = start + 2, 0
        while (found := _MARKER.search(data, position)) and found[0] != b"\xff\xd9":
            marker, body = found[0][1], found.end() + 2
            position = found.end() + int.from_bytes(data[found.end() : body])
            self.segments.append((marker, data[body:position]))
            if marker == 0xDA and not self.first_scan:
                self.first_scan = found.start() - start
            if marker in _START_OF_FRAME and position <= len(data):
                self.depth, height, width, self.channels = struct.unpack_from(">BHHB", data, body)
                check_size(width, height)
        if not found:
            raise PatchwashError(TRUNCATED)
        if not self.first_scan or not {marker for marker, _ in self.segments} & _START_OF_FRAME:
            raise PatchwashError("the JPEG holds no picture")
        if sum(marker == 0xDA for marker, _ in self.segments) > _MOST_SCANS:
            raise PatchwashError(f"the JPEG is past the limit of {_MOST_SCANS} scans")
        if self.depth != 8:
            raise PatchwashError(f"{self.depth}-bit JPEG is not supported")
        self.data = data[start : found.end()]

    def find(self, marker: int, prefix: bytes) -> bytes:
        return next(self._find_all(marker, prefix), b"")

    def _find_all(self, marker: int, prefix: bytes) -> Iterator[bytes]:
        return (b[len(prefix) :] for m, b in self.segments if m == marker and b.startswith(prefix))

    def decode(self) -> Frame:
        exif, xmp = self.find(0xE1, metadata.EXIF_PREFIX), self.find(0xE1, _XMP)
        orientation = metadata.read_orientation(exif, xmp)
        samples = self._decode_strictly()
        if self.channels == 4:  # Pillow knows Adobe's conventions for inks
            return Frame(np.array(JpegImageFile(BytesIO(self.data))), orientation, colours=4)
        if samples is None:
            samples = imagecodecs.jpeg8_decode(self.data)
        return Frame(samples, orientation)

    def _decode_strictly(self) -> np.ndarray | None:
        """The samples, or None after a harmless quirk. Other decoders make up what is lost."""
        # Only the first warning is told, so the header goes in without its stray bytes.
        header = takewhile(lambda segment: segment[0] != 0xDA, self.segments)
        needed = [_segment(marker, body) for marker, body in header if marker not in _PAYLOADS]
        scans = memoryview(self.data)[self.first_scan :]
        data = b"".join([b"\xff\xd8", *needed, scans])
        samples, lost = None, has_hole(self.segments, self.data, self.first_scan)
        colours = {1: "GRAY", 4: "CMYK"}.get(self.channels, "RGB")
        try:
            samples = simplejpeg.decode_jpeg(data, colours)
        except ValueError as warning:
            lost |= warning_means_loss(str(warning), self.segments, scans)
        if lost:
            raise PatchwashError("the JPEG's picture data is damaged or truncated")
        return samples

    def encode(self, frame: Frame) -> bytes:
        """Everything from the tables on."""
        original = JpegImageFile(BytesIO(self.data))
        if not original.quantization:
            raise PatchwashError("lossless JPEG cannot be written back")
        tables = [original.quantization[layer[3]] for layer in original.layer]
        transform = original.info.get("adobe_transform")
        if transform == 2:  # YCCK is written as CMYK, where no channel is mere chroma
            tables = tables[:1]
        while len(tables) > 1 and tables[-1] == tables[-2]:
            tables.pop()
        rgb = transform == 0 and self.channels == 3 and "jfif" not in original.info
        data = save(
            to_pillow(frame.samples, original.mode),
            "JPEG",
            qtables=tables,
            subsampling=0 if rgb else max(0, get_sampling(original)),
            progressive="progressive" in original.info,
            keep_rgb=rgb,
        )
        return data[20:] if data.startswith(b"JFIF", 6) else data[2:]

    def scrubbed_head(self) -> bytes:
        """The start marker and the metadata that is known to hold no picture."""
        kept = []
        for marker, body in self.segments:
            if marker == 0xE0 and body.startswith(b"JFIF\0"):
                kept.append((marker, body[:12] + b"\0\0"))
            elif marker == 0xE1 and body.startswith(metadata.EXIF_PREFIX):
                kept.append((marker, metadata.scrub_exif(body)))
            elif marker == 0xE1 and body.startswith(_XMP):
                kept.append((marker, metadata.scrub_xmp(body)))
            elif marker == 0xFE or (marker == 0xE2 and body.startswith(b"ICC_PROFILE\0")):
                kept.append((marker, body))
        resources = metadata.scrub_photoshop(b"".join(self._find_all(0xED, _PHOTOSHOP)))
        for start in range(0, len(resources), 65000):
            kept.append((0xED, _PHOTOSHOP + resources[start : start + 65000]))
        return b"\xff\xd8" + b"".join(_segment(marker, body) for marker, body in kept if body)


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body
