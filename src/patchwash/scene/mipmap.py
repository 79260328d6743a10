"""Trilinear filtering, as weighted indices into a table of texels.

The table holds every level of a stack of pages, coarsest level first. So a caller that needs no
fine level builds a short table, and the indices still hold.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Taps(NamedTuple):
    """The colour of point p is the sum over k of `weights[k, p] * table[:, indices[k, p]]`."""

    indices: Tensor
    weights: Tensor


def _levels(pages: int, height: int, width: int) -> list[tuple[int, int, int]]:
    """Width, height and first index in the table, from the finest level to a single texel."""
    count = (max(height, width) - 1).bit_length() + 1
    sizes = [(-(-width >> level), -(-height >> level)) for level in range(count)]
    starts = [0, *accumulate(pages * across * down for across, down in sizes[:0:-1])]
    return [(*size, start) for size, start in zip(sizes, starts[::-1], strict=True)]


def mip_table(pages: Tensor, last: int) -> Tensor:
    """3 x T from 3 x pages x H x W, without the levels that lie wholly past index `last`."""
    kept = []
    for width, height, start in _levels(*pages.shape[1:]):
        if pages.shape[2:] == (2 * height, 2 * width):
            pages = functional.avg_pool2d(pages, 2)
        elif pages.shape[2:] != (height, width):
            pages = functional.interpolate(pages, (height, width), mode="bilinear", antialias=True)
        if start <= last:
            kept.append(pages.flatten(1))
    return torch.cat(kept[::-1], 1)


def mip_taps(
    shape: tuple[int, ...], points: Tensor, slopes: Tensor, page: Tensor | None = None
) -> Taps:
    """Eight taps for each of 2 x P points (x, y), where a page spans 0 to 1.

    `shape` is (pages, H, W). `slopes` is 2 x 2 x P: how x and y change over a pixel's width and
    height. Without `page`, the one page repeats; with it, each page ends at its border.
    """
    levels = torch.tensor(_levels(*shape), device=points.device).T
    reach = slopes.square().sum(1) * levels[:2, :1].square()
    level = reach.amax(0).clamp_min_(1).log2_().mul_(0.5).clamp_max_(levels.shape[1] - 1)
    finer = level.floor()
    pair = torch.stack([finer, (finer + 1).clamp_max_(levels.shape[1] - 1)]).long().flatten()
    sizes = levels[:2].to(points.dtype).index_select(1, pair).view(2, 1, 2, -1)

    # Axes from here on: x or y, the texel before or after, the finer or coarser level, the point.
    position = points[:, None, None] * sizes - 0.5
    before = position.detach().floor()
    cells = torch.cat([before, before + 1], 1)
    start = levels[2].index_select(0, pair).view(2, -1)
    if page is None:
        cells -= (cells / sizes).floor_().mul_(sizes)
    else:
        cells = cells.clamp_min_(0).minimum(sizes - 1)
        start = start + page * (sizes[0, 0] * sizes[1, 0]).long()
    columns, rows = cells.long()
    indices = (rows * sizes[0].long() + start)[:, None] + columns

    past, coarse = position - before, level - finer
    across, down = torch.cat([1 - past, past], 1)
    weights = (down * torch.stack([1 - coarse, coarse]))[:, None] * across
    return Taps(indices.flatten(0, 2), weights.flatten(0, 2))
