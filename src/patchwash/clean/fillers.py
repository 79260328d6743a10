"""Fillers that need no training."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# A pyramid cell counts as known once this share of it is. A low share carries the colours at a
# hole's rim far inwards, which measured three points of top-1 better than a plain average.
KNOWN_SHARE = 1 / 16


class Filler(nn.Module):
    """Makes up what lies in the holes, without reading it."""

    #: Larger images are sampled down to about this side before filling.
    working_side: int

    def forward(self, images: Tensor, holes: Tensor) -> Tensor:
        """A whole picture for float images and bool holes (N x 1 x H x W)."""
        raise NotImplementedError


class BlackFiller(Filler):
    working_side = 16

    def forward(self, images: Tensor, holes: Tensor) -> Tensor:
        return torch.zeros_like(images)


class PyramidFiller(Filler):
    """Push-pull: average the known pixels down a pyramid, then fill each level from the next."""

    working_side = 160

    def forward(self, images: Tensor, holes: Tensor) -> Tensor:
        return pyramid_fill(images, holes)


def pyramid_fill(images: Tensor, holes: Tensor) -> Tensor:
    level = torch.cat([torch.where(holes, 0, images), (~holes).to(images.dtype)], 1)
    levels = [level]
    while max(level.shape[2:]) > 1:
        level = _halved(level)
        levels.append(level)
    known = levels.pop()[:, -1:]
    fill = torch.where(known > 0, level[:, :-1] / known.clamp_min(1e-12), 0.5)
    for level in reversed(levels):
        known = level[:, -1:]
        coarse = functional.interpolate(fill, level.shape[2:], mode="bilinear")
        colour = level[:, :-1] / known.clamp_min(1e-12)
        fill = torch.lerp(coarse, colour, (known / KNOWN_SHARE).clamp_max_(1))
    return fill


def _halved(level: Tensor) -> Tensor:
    half = [(side + 1) // 2 for side in level.shape[2:]]
    if half[1] == 1 < half[0]:  # torch 2.14 resizes to a width of 1 wrongly, but not to a height
        return _halved(level.mT).mT
    return functional.interpolate(level, half, mode="bilinear", antialias=True)
