"""A picture's size and orientation, without decoding it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np


class PictureSize(NamedTuple):
    width: int  #: of the upright picture
    height: int
    orientation: int

    def to_pixels(self, boxes: np.ndarray) -> np.ndarray:
        """Corners as shares of the upright picture, in its pixels and cut at its edges."""
        return boxes.clip(0, 1) * [self.width, self.height, self.width, self.height]


def read_size(path: Path) -> PictureSize:
    from PIL import Image

    with Image.open(path) as image:
        orientation = image.getexif().get(274, 1)
        width, height = image.size[:: -1 if orientation > 4 else 1]
    return PictureSize(width, height, orientation)
