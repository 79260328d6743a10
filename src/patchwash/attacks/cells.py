"""Noise on a coarse grid. Gradients are alike in nearby pixels, so it learns more from a query."""

import torch
from torch import Tensor
from torch.nn import functional


def grid_for(images: Tensor, cells: float) -> tuple[int, int, int]:
    """Channels, rows and columns: about `cells` squared cells, none smaller than a pixel."""
    channels, height, width = images.shape[1:]
    scale = min(1, cells / (height * width) ** 0.5)
    return channels, max(1, round(scale * height)), max(1, round(scale * width))


def enlarge(values: Tensor, images: Tensor, mode: str = "nearest") -> Tensor:
    values = values.to(images)
    if values.shape[2:] == images.shape[2:]:
        return values
    return functional.interpolate(values, images.shape[2:], mode=mode)


def random_signs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=generator, dtype=torch.float32).mul_(2).sub_(1)
