"""AVIF. imagecodecs keeps the depth and Pillow the metadata, so each writes its half."""

import re
import struct
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageSequence
from PIL.AvifImagePlugin import AvifImageFile

from patchwash.data.formats import metadata
from patchwash.data.formats.boxes import check_boxes, find_boxes
from patchwash.data.formats.picture import Picture, save, to_pillow
from patchwash.data.frame import MAX_MOVING_PIXELS, Frame, check_size, upright
from patchwash.errors import PatchwashError

_CHROMA = {0: "4:4:4", 2: "4:2:2", 3: "4:2:0", 7: "4:0:0"}
_SRGB = b"nclx" + struct.pack(">HHH", 1, 13, 6)
_SPEED = 9


class Avif(Picture):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        check_boxes(BytesIO(data))
        self.image = AvifImageFile(BytesIO(data))
        check_size(*self.image.size)
        self.orientation = metadata.read_orientation(self.image.info.get("exif"))
        # Alpha has a configuration of its own, which is grey.
        configurations = [data[box][2] for box in _boxes(data, b"av1C")]
        flags = min(configurations or [data[data.index(b"av1C") + 6]], key=lambda f: f & 0x10)
        self.bits = 12 if flags & 0x20 else 10 if flags & 0x40 else 8
        self.chroma = _CHROMA[flags >> 2 & 7]
        self.durations: list[int] = []

    def frames(self) -> Iterator[Frame]:
        if not self.image.is_animated:
            yield Frame(imagecodecs.avif_decode(self.data), self.orientation, bits=self.bits)
            return
        check_size(*self.image.size, MAX_MOVING_PIXELS)
        for image in ImageSequence.Iterator(self.image):
            samples = np.array(image)
            self.durations.append(image.info["duration"])
            yield Frame(samples, self.orientation)

    def encode(self, frames: list[Frame]) -> bytes:
        info = self.image.info
        options: dict[str, Any] = {
            "icc_profile": info.get("icc_profile"),
            "exif": metadata.scrub_exif(info.get("exif", b"")),
            "xmp": metadata.scrub_xmp(info.get("xmp", b"")),
            "subsampling": self.chroma,
            "speed": _SPEED,
        }
        colour = next((self.data[box] for box in _colour_boxes(self.data)), _SRGB)
        primaries, transfer, matrix = struct.unpack_from(">HHH", colour, 4)
        # The identity matrix is what lossless files use.
        quality = 100 if matrix == 0 else self.lossy_quality(frames) - 5
        if len(frames) > 1:
            if self.bits > 8:
                raise PatchwashError(f"animated {self.bits}-bit AVIF cannot be written back")
            # Pillow's encoder crashes on an animation with a rotation, so it is stored upright.
            first, *others = (to_pillow(upright(f.samples, f.orientation)) for f in frames)
            if self.orientation != 1:
                exif = Image.Exif()
                exif.load(options["exif"])
                exif[ExifTags.Base.Orientation] = 1
                xmp = re.sub(rb'(tiff:Orientation(?:="|>))\d', rb"\g<1>1", options["xmp"])
                options |= {"exif": exif, "xmp": xmp}
            options |= {"save_all": True, "append_images": others, "duration": self.durations}
            data = save(first, "AVIF", quality=quality, **options)
            head, mark, rest = data.partition(b"mdat")
            for default in (_SRGB[:8], b"nclx\0\2\0\2"):
                head = head.replace(default, colour[:8])
            return head + mark + rest
        samples = frames[0].samples
        coded = imagecodecs.avif_encode(
            samples,
            quality,
            speed=_SPEED,
            bitspersample=self.bits,
            pixelformat="yuv" + self.chroma.replace(":", ""),
            primaries=primaries,
            transfer=transfer,
            matrix=matrix,
        )
        has_alpha = samples.shape[2] % 2 == 0
        shell = save(Image.new("RGBA" if has_alpha else "RGB", (8, 8)), "AVIF", **options)
        return _transplant(bytes(coded), shell)


def _transplant(coded: bytes, shell: bytes) -> bytes:
    """Put one libavif file's pictures in place of another's. What changes keeps its length."""
    file = bytearray(shell)
    pairs = list(zip(_colour_boxes(coded), _colour_boxes(shell), strict=True))
    for name in (b"ispe", b"pixi", b"av1C"):
        pairs += zip(_boxes(coded, name), _boxes(shell, name), strict=False)
    for source, target in pairs:
        memoryview(file)[target] = coded[source]
    # Items are listed colour first, then alpha, each with one offset and length.
    (source,), (target,) = _boxes(coded, b"iloc"), _boxes(shell, b"iloc")
    for at in range(14, source.stop - source.start, 14):
        offset, length = struct.unpack_from(">II", coded, source.start + at)
        struct.pack_into(">II", file, target.start + at, len(file), length)
        file += coded[offset : offset + length]
    (data,) = _boxes(shell, b"mdat")
    struct.pack_into(">I", file, data.start - 8, len(file) - data.start + 8)
    return bytes(file)


def _boxes(data: bytes, name: bytes) -> list[slice]:
    return list(find_boxes(BytesIO(data), name))


def _colour_boxes(data: bytes) -> list[slice]:
    return [box for box in _boxes(data, b"colr") if data.startswith(b"nclx", box.start)][:1]
