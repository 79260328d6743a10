"""Frames of a live camera, as NumPy or Pillow gives them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from patchwash.clean.regions import Finding
from patchwash.errors import PatchwashError
from patchwash.images import check_images

Picture = np.ndarray | Image.Image
_MODES = ("RGB", "RGBA", "L", "LA", "I;16", "F")


@dataclass(frozen=True)
class Frame(Finding):
    """A cleaned frame. No `regions` means that nothing was found, and `image` is unchanged."""

    image: Picture


def clean_frame(frame: Picture, clean_pixels: Callable[[np.ndarray], Finding]) -> Frame:
    """Clean a copy of the frame's colour channels, and return it in the form that it came in."""
    if not isinstance(frame, Picture):
        raise PatchwashError(f"a frame must be a NumPy array or a PIL image, not {type(frame)}")
    if isinstance(frame, Image.Image) and frame.mode not in _MODES:
        raise PatchwashError(f"convert this {frame.mode} frame to one of {', '.join(_MODES)}")
    pixels = np.array(frame, order="C")
    if pixels.ndim not in (2, 3) or np.atleast_3d(pixels).shape[2] > 4 or not pixels.size:
        raise PatchwashError(f"a frame must be H x W or H x W x C (1 to 4), not {pixels.shape}")
    colours = np.atleast_3d(pixels)
    colours = colours[..., : 3 if colours.shape[2] > 2 else 1]
    if pixels.dtype not in (np.uint8, np.uint16, np.float16, np.float32, np.float64):
        raise PatchwashError(f"a frame must be uint8, uint16 or float, not {pixels.dtype}")
    if pixels.dtype.kind == "f":
        check_images(torch.from_numpy(colours).permute(2, 0, 1)[None])
    finding = clean_pixels(colours)
    image: Picture = pixels
    if isinstance(frame, Image.Image):
        image = Image.fromarray(pixels) if finding.regions else frame.copy()
    return Frame(finding.mask, finding.regions, finding.share, image)
