"""Random holes like those that locators cut: tilted boxes, ellipses and blocks of a grid."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_SHAPES = 3


def random_holes(count: int, side: int, generator: torch.Generator) -> Tensor:
    """Bool masks, count x 1 x side x side, sized for patches in photos of about 224 px."""

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(count, _SHAPES, 1, 1).uniform_(low, high, generator=generator)

    x = torch.arange(side) - uniform(0, side)
    y = torch.arange(side)[:, None] - uniform(0, side)
    angle, radius, stretch = uniform(0, math.pi), uniform(10, 30), uniform(0.8, 1.25)
    along = (x * angle.cos() + y * angle.sin()).abs() / (radius * stretch)
    across = (y * angle.cos() - x * angle.sin()).abs() / (radius / stretch)
    reach = torch.where(uniform(0, 1) < 0.8, along.maximum(across), along.hypot(across))
    shapes = (reach < 1).any(1, True)

    blocks = (torch.rand(count, 1, 5, 5, generator=generator) < 0.2).float()
    blocks = functional.interpolate(blocks, side).bool()
    return torch.where(uniform(0, 1)[:, :1] < 0.75, shapes, blocks)
