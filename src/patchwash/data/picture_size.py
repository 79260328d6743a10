"""A picture's size and orientation as `read_rgb` will find them, without decoding it."""

import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from patchwash.data.formats.metadata import read_orientation
from patchwash.data.kinds import HEAD_BYTES, kind_of_content
from patchwash.data.pictures import describe_failure, open_picture
from patchwash.errors import PatchwashError


class PictureSize(NamedTuple):
    width: int  #: of the upright picture
    height: int
    orientation: int

    def to_pixels(self, boxes: np.ndarray) -> np.ndarray:
        """Corners as shares of the upright picture, in its pixels and cut at its edges."""
        return boxes.clip(0, 1) * [self.width, self.height, self.width, self.height]


def read_size(path: Path) -> PictureSize:
    try:
        width, height, orientation = _read_header(path)
    except Exception as error:  # each reader has errors of its own
        raise PatchwashError(f"cannot read {path}: {describe_failure(error)}") from error
    if orientation in (5, 6, 7, 8):
        return PictureSize(height, width, orientation)
    return PictureSize(width, height, orientation if orientation in (2, 3, 4) else 1)


def _read_header(path: Path) -> tuple[int, int, int]:
    with path.open("rb") as file:
        kind = kind_of_content(file.read(HEAD_BYTES))
    # Pillow lacks HEIF and some TIFFs, and decodes a PNG to find the EXIF at its end.
    picture: Any = None if kind in ("jpeg", "webp") else open_picture(path.read_bytes())
    if kind == "heif":
        width, height = picture.file.size
        return width, height, 1
    if kind == "avif":
        width, height = picture.image.size
        return width, height, picture.orientation
    if kind == "tiff":
        page = picture.pages[0]
        return page.imagewidth, page.imagelength, int(page.tags.valueof(274, 1))
    if kind == "png":
        return picture.width, picture.height, picture.orientation
    with Image.open(path) as image:
        return *image.size, read_orientation(image.info.get("exif"), image.info.get("xmp"))


def declared_pixels(path: Path) -> int:
    """Of all its frames. 0 if it is damaged, which whoever decodes it will report."""
    with warnings.catch_warnings(action="ignore"):
        with suppress(Exception), Image.open(path) as image:  # this reads little of a large file
            return image.width * image.height * getattr(image, "n_frames", 1)
        with suppress(PatchwashError):
            return math.prod(read_size(path)[:2])
    return 0
