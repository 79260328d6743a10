"""Smooth fields over a picture, from uniform cubic B-splines."""

import torch
from torch import Tensor

#: Control points that move less than 0.48 of their spacing cannot fold the plane: Choi and Lee,
#: "Injectivity Conditions of 2D and 3D Uniform Cubic B-Spline Functions" (2000).
SAFE_MOVE = 0.4


def spline_field(controls: Tensor, size: tuple[int, int]) -> Tensor:
    """... x `size` at the pixels' centres, each a convex combination of the controls.

    `controls` is ... x (rows + 3) x (columns + 3), for rows x columns cells across the picture.
    """
    down, across = (
        _basis(count, pixels, controls)
        for count, pixels in zip(controls.shape[-2:], size, strict=True)
    )
    return down @ controls @ across.T


def with_still_edges(inner: Tensor) -> Tensor:
    """All the controls of a field that is 0 along the picture's edges, from those inside it."""
    for dim in (-2, -1):
        first, last = inner.narrow(dim, 0, 1), inner.narrow(dim, -1, 1)
        inner = torch.cat([-first, 0 * first, inner, 0 * last, -last], dim)
    return inner


def _basis(count: int, pixels: int, like: Tensor) -> Tensor:
    centres = torch.arange(pixels, dtype=like.dtype, device=like.device) + 0.5
    knots = torch.arange(count, device=like.device) - 1
    apart = (centres[:, None] * ((count - 3) / pixels) - knots).abs()
    return ((2 - apart).relu() ** 3 - 4 * (1 - apart).relu() ** 3) / 6
