"""Trilinear filtering, as weighted indices into a table of texels.

The table holds every level of a stack of pages, coarsest level first. So a caller that needs no
fine level builds a short table, and the indices still hold.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.images import as_float

_SMALL_LEVEL = 1 << 13


class Taps(NamedTuple):
    """The colour of point p is the sum over k of `weights[k, p] * table[:, indices[k, p]]`."""

    indices: Tensor
    weights: Tensor

    def read(self, table: Tensor) -> Tensor:
        """3 x P colours, differentiable in the 3 x T table."""
        return _Read.apply(as_float(table), *self)


class _Read(torch.autograd.Function):
    """One channel at a time, so that the work stays in a CPU's cache."""

    @staticmethod
    def forward(context: Any, table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(indices, weights)
        context.shape = table.shape
        texels = (row.index_select(0, indices.flatten()) for row in table.contiguous())
        return torch.stack([each.view_as(weights).mul_(weights).sum(0) for each in texels])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        indices, weights = context.saved_tensors
        total, places = gradient.new_zeros(context.shape), indices.flatten().long()
        for channel, share in enumerate(gradient):
            total[channel].scatter_add_(0, places, (weights * share).flatten())
        return total, None, None


def _levels(pages: int, height: int, width: int) -> list[tuple[int, int, int]]:
    """Width, height and first index in the table, from the finest level to a single texel."""
    count = (max(height, width) - 1).bit_length() + 1
    sizes = [(-(-width >> level), -(-height >> level)) for level in range(count)]
    starts = [0, *accumulate(pages * across * down for across, down in sizes[:0:-1])]
    return [(*size, start) for size, start in zip(sizes, starts[::-1], strict=True)]


class _WithHalf(torch.autograd.Function):
    """A level, and `avg_pool2d(level, 2)`, which on a CPU would cost as much as the rest of a view.

    With both as outputs, their gradients are joined in one pass over the level.
    """

    @staticmethod
    def forward(context: Any, level: Tensor) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        rows = level[:, :, 0::2] + level[:, :, 1::2]
        return level, (rows[..., 0::2] + rows[..., 1::2]).mul_(0.25)

    @staticmethod
    def backward(context: Any, own: Tensor | None, half: Tensor | None) -> Tensor | None:
        if half is None:
            return own
        # Each column twice, many times quicker than by `stack`.
        rows = torch.view_as_real(torch.complex(half, half)).flatten(3)[:, :, :, None]
        own = half.new_zeros(2, 1) if own is None else own.unflatten(2, (-1, 2))
        return own.add(rows, alpha=0.25).flatten(2, 3)


def mip_table(pages: Tensor, last: int) -> Tensor:
    """3 x T from 3 x pages x H x W, without the levels that lie wholly past index `last`."""
    kept, level = [], as_float(pages)
    for (_, _, start), (width, height, _) in pairwise(_levels(*pages.shape[1:])):
        if level.shape[2:] != (2 * height, 2 * width):
            coarser = functional.interpolate(
                level, (height, width), mode="bilinear", antialias=True
            )
        elif level.numel() < _SMALL_LEVEL:
            coarser = functional.avg_pool2d(level, 2)
        else:
            level, coarser = _WithHalf.apply(level)
        if start <= last:
            kept.append(level.flatten(1))
        level = coarser
    return torch.cat([level.flatten(1), *kept[::-1]], 1)


def mip_taps(
    shape: tuple[int, ...], points: Tensor, slopes: Tensor, page: Tensor | None = None
) -> Taps:
    """Eight taps for each of 2 x P points (x, y), where a page spans 0 to 1.

    `shape` is (pages, H, W). `slopes` is 2 x 2 x P: how x and y change over a pixel's width and
    height. Without `page`, the one page repeats; with it, each page ends at its border.
    """
    levels = torch.tensor(_levels(*shape), dtype=torch.int32, device=points.device).T.contiguous()
    extents, coarsest = levels[:2].to(points.dtype), levels.shape[1] - 1
    reach = (slopes * extents[:, :1, None]).square_().sum(1).amax(0)
    level = reach.clamp_min_(1).log2_().mul_(0.5).clamp_max_(coarsest)
    finer = level.floor()
    pair = torch.cat([finer, level.ceil()]).int()
    sizes = torch.stack([each.index_select(0, pair) for each in extents]).view(2, 1, 2, -1)

    if page is None:
        points = points - points.floor()  # far out, single precision could not count texels
    # Axes from here on: x or y, the texel before or after, the finer or coarser level, the point.
    position = (points[:, None, None] * sizes).sub_(0.5)
    before = position.floor()
    steps = before.new_tensor([0, 1]).view(2, 1, 1)
    cells = before + steps
    start = levels[2].index_select(0, pair).view(2, -1)
    if page is None:
        cells.addcmul_((cells / sizes).floor_(), sizes, value=-1)
    else:
        cells = cells.clamp_min_(0).minimum(sizes - 1)
        start += page * (sizes[0, 0] * sizes[1, 0]).int()
    columns, rows = cells.int()
    indices = rows.mul_(sizes[0].int()).add_(start)[:, None] + columns

    across, down = (position.sub_(before) - (1 - steps)).abs_()
    weights = down.mul_((level - finer - (1 - steps[:, 0])).abs_())[:, None] * across
    return Taps(indices.flatten(0, 2), weights.flatten(0, 2))
