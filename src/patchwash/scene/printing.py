"""How well a pattern survives a printer and a lens."""

import colorsys

import torch
from torch import Tensor

# A stand-in for an office printer: no pure black or white, no fully saturated colour.
_GREYS = [(value,) * 3 for value in (0.12, 0.3, 0.5, 0.7, 0.9)]
_HUES = [
    colorsys.hsv_to_rgb(hue / 12, saturation, value)
    for hue in range(12)
    for saturation, value in ((0.75, 0.85), (0.7, 0.5), (0.35, 0.85))
]
PRINTABLE_COLOURS = (*_GREYS, *_HUES)


def total_variation(patterns: Tensor) -> Tensor:
    """The mean step between neighbouring pixels, for each entry of the first dimension."""
    steps = sum(patterns.diff(dim=dim).abs().flatten(1).sum(1) for dim in (-2, -1))
    return torch.as_tensor(steps) / patterns[0].numel()


def non_printability(patterns: Tensor, palette: Tensor) -> Tensor:
    """The mean distance to the nearest of M x 3 printable colours, likewise."""
    colours = patterns.movedim(-3, -1).flatten(1, -2).expand(-1, -1, 3)
    nearest = palette[torch.cdist(colours.detach(), palette[None]).argmin(2)]
    return torch.linalg.vector_norm(colours - nearest, dim=2).mean(1)
