"""BMP: painted pixels are set in a copy of the file, so the header and spare bits all stay."""

import struct
from collections.abc import Iterator
from io import BytesIO

import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from patchwash.data.formats.picture import Picture, save
from patchwash.data.frame import Frame, check_size, pack_rows, rgba_palette

_RUN_LENGTH = (1, 2)
_BIT_FIELDS = 3


class Bmp(Picture):
    def frames(self) -> Iterator[Frame]:
        self.image = image = BmpImageFile(BytesIO(self.data))
        check_size(*image.size)
        self.tile = image.tile[0]
        if image.mode == "1":
            yield Frame(np.array(image.convert("L")) >> 7, bits=1)
        else:
            palette = rgba_palette(bytes(image.getpalette() or b"")) if image.mode == "P" else None
            yield Frame(np.array(image), palette=palette)

    def encode(self, frames: list[Frame]) -> bytes:
        samples, painted = frames[0].samples, frames[0].painted
        assert painted is not None and isinstance(self.tile.args, tuple)
        if self.image.info["compression"] in _RUN_LENGTH:
            self.image.frombytes(samples.tobytes())
            return save(self.image, "BMP", dpi=self.image.info["dpi"])
        (bits,) = struct.unpack_from("<H", self.data, 24 if self.data[14] == 12 else 28)
        (height, width), (_, stride, direction) = painted.shape, self.tile.args
        file = bytearray(self.data.ljust(self.tile.offset + height * stride, b"\0"))
        rows = np.frombuffer(file, np.uint8, height * stride, self.tile.offset)
        rows = rows.reshape(height, stride)[::direction, : (width * bits + 7) // 8]
        if bits <= 8:
            rows[:] = pack_rows(samples, bits)
            return bytes(file)
        fields = (0x7C00, 0x3E0, 0x1F) if bits == 16 else (0xFF0000, 0xFF00, 0xFF)
        if self.image.info["compression"] == _BIT_FIELDS and any(self.data[54:66]):
            fields = struct.unpack_from("<III", self.data, 54)
        stored, inside, size = rows.reshape(height, width, -1), painted > 0, bits // 8
        words = np.pad(stored[inside], ((0, 0), (0, 4 - size))).view("<u4")
        for channel, field in enumerate(fields):
            step = field & -field
            level = (samples[:, :, channel][inside] * (field // step / 255)).round()
            words[:, 0] = words[:, 0] & ~np.uint32(field) | level.astype(np.uint32) * step
        stored[inside] = words.view(np.uint8)[:, :size]
        return bytes(file)
