"""Fillers that need no training."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.clean.boxes import masked_boxes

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
    filled = images.clone()
    if not (boxes := list(masked_boxes(holes))):
        return filled
    level = torch.cat([images, torch.ones_like(images[:, :1])], 1)
    for rows, columns in boxes:
        level[..., rows, columns].masked_fill_(holes[..., rows, columns], 0)
    fill = _push_pull(_halved(level))
    # The finest level is most of the work, and changes only in the holes.
    for rows, columns in boxes:
        box = (..., rows, columns)
        inside = _stretched(_stretched(fill, 2, images.shape[2], rows), 3, images.shape[3], columns)
        filled[box] = torch.where(holes[box], inside, images[box])
    return filled


def _push_pull(level: Tensor) -> Tensor:
    """Colours from sums of known colours and, in the last channel, the share that is known."""
    levels = []
    # A level that counts as known all over takes nothing from coarser ones.
    while max(level.shape[2:]) > 1 and level[:, -1].amin() < KNOWN_SHARE:
        levels.append(level)
        level = _halved(level)
    known = level[:, -1:]
    fill = torch.where(known > 0, level[:, :-1] / known.clamp_min(1e-12), 0.5)
    for level in reversed(levels):
        known = level[:, -1:]
        coarse = functional.interpolate(fill, level.shape[2:], mode="bilinear")
        colour = level[:, :-1] / known.clamp_min(1e-12)
        fill = torch.lerp(coarse, colour, (known / KNOWN_SHARE).clamp_max_(1))
    return fill


def _stretched(values: Tensor, dim: int, side: int, span: slice) -> Tensor:
    """One span of `values`, resized bilinearly to `side` along rows (2) or columns (3)."""
    count = values.shape[dim]
    centres = torch.arange(span.start + 0.5, span.stop, dtype=torch.float32, device=values.device)
    places = (centres * (count / side) - 0.5).clamp_(0, count - 1)
    before, after = (values.index_select(dim, at.long()) for at in (places, places.ceil()))
    return torch.lerp(before, after, places.frac().to(values.dtype).view(-1, *[1] * (3 - dim)))


def _halved(level: Tensor) -> Tensor:
    half = [(side + 1) // 2 for side in level.shape[2:]]
    if half[1] == 1 < half[0]:  # torch 2.14 resizes to a width of 1 wrongly, but not to a height
        return _halved(level.mT).mT
    return functional.interpolate(level, half, mode="bilinear", antialias=True)
