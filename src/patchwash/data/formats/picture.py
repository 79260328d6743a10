"""What every picture format offers."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image

from patchwash.data.frame import Frame


class Picture:
    """A file's bytes. Subclasses check its size, and that it is whole, before they decode."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def frames(self) -> Iterator[Frame]:
        """Every frame or page without the previews, the main one first."""
        raise NotImplementedError

    def encode(self, frames: list[Frame]) -> bytes:
        """The file again, with these samples and without its previews. Call it once, and last."""
        raise NotImplementedError

    def lossy_quality(self, frames: list[Frame]) -> int:
        """A quality that hides one more generation: the more bits a pixel had, the higher."""
        pixels = sum(frame.samples[:, :, 0].size for frame in frames)
        return round(float(np.interp(8 * len(self.data) / pixels, (0.5, 2, 4), (88, 94, 99))))


def to_pillow(samples: np.ndarray, mode: str | None = None) -> Image.Image:
    height, width, channels = samples.shape
    mode = mode or ("L", "LA", "RGB", "RGBA")[channels - 1]
    buffer: Any = np.ascontiguousarray(samples)
    return Image.frombuffer(mode, (width, height), buffer, "raw", mode, 0, 1)


def save(image: Image.Image, format: str, **options: Any) -> bytes:
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
