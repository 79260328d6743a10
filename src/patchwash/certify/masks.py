"""PatchCleanser's masks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from patchwash.errors import PatchwashError
from patchwash.images import to_grey

MaskSet = tuple[int, ...]
"""Masks applied together, as sorted indices into the grid."""


def mask_grid(height: int, width: int, patch_size: int, masks_per_side: int) -> Tensor:
    """M x H x W rectangles, such that the patch lies wholly inside one wherever it is."""
    if patch_size > min(height, width):
        raise PatchwashError(f"a {patch_size} px patch does not fit a {width} x {height} image")
    rows, columns = (_bands(side, patch_size, masks_per_side) for side in (height, width))
    return (rows[:, None, :, None] & columns[None, :, None, :]).flatten(0, 1)


def _bands(side: int, patch_size: int, count: int) -> Tensor:
    stride = math.ceil((side - patch_size + 1) / count)
    size = patch_size + stride - 1
    starts = torch.tensor([*range(0, side - size, stride), side - size])
    offsets = torch.arange(side) - starts[:, None]
    return (offsets >= 0) & (offsets < size)


def paint(image: Tensor, grid: Tensor, sets: Sequence[MaskSet], color: Tensor) -> Tensor:
    """One copy of a C x H x W image for each set of masks."""
    hidden = torch.stack([grid[list(masks)].any(0) for masks in sets])
    return torch.where(hidden[:, None], color, image)


def color_for(images: Tensor, color: Sequence[float]) -> Tensor:
    """The mask's colour as C x 1 x 1. Grey images take its brightness."""
    pixel = torch.tensor(color, dtype=torch.float64).view(-1, 1, 1)
    return (to_grey(pixel) if images.shape[1] == 1 else pixel.expand(3, 1, 1)).to(images)
