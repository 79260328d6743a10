"""The nearest triangle at each point of a grid, by scan lines.

Corners stay homogeneous, as (x z, y z, z), after Olano and Greer, "Triangle Scan Conversion using
2D Homogeneous Coordinates". So a triangle that reaches behind the camera needs no splitting.
Coordinates come first in every tensor, which keeps the arithmetic on contiguous rows.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from patchwash.scene.textures import Spots, pick

CHUNK = 1 << 16  #: rows or points in hand at once, whatever the size of the triangles
_FAR_AWAY = 1e30
_ROUNDING = 1e-2  # rows this close to a triangle are left for its edges to decide


class Triangles(NamedTuple):
    corners: Tensor  #: 3 coordinates x 3 corners x F
    edges: Tensor  #: 3 x 3 x F: a x + b y + c is 0 along the edge opposite each corner
    plane: Tensor  #: 3 x F, the sum of the edges
    volume: Tensor  #: F; the plane over this is 1 / z

    @classmethod
    def between(cls, corners: Tensor) -> Self:
        start, end = corners.roll(-1, 1), corners.roll(1, 1)
        along = end - start
        # Neighbours get exactly opposite numbers for their common edge, which leaves no cracks.
        edges = cross((start + end).mul_(0.5), along)
        plane = cross(along[:, 1], along[:, 2])
        return cls(corners, edges, plane, (plane * corners[:, 0]).sum(0))

    def spots(self, face: Tensor, x: Tensor, y: Tensor, width: Tensor | float) -> Spots:
        """Where squares of this width, centred on (x, y), lie on their faces."""
        lines = torch.cat([self.edges[:, 1:], self.plane[:, None]], 1)
        lines = pick(lines.flatten(0, 1), face).view(3, 3, -1)
        values = torch.addcmul(lines[2], lines[0], x).addcmul_(lines[1], y)
        # A pixel's centre may lie outside a face that is seen edge-on.
        weights = (values[:2] / values[2]).nan_to_num_(0).clamp_(-2, 3)
        slopes = lines[:2, :2].transpose(0, 1) - weights[:, None] * lines[:2, 2]
        slopes = slopes.mul_(width / values[2]).nan_to_num_(0).clamp_(-1e6, 1e6)
        return Spots(face, weights, slopes.contiguous())


def cross(first: Tensor, second: Tensor) -> Tensor:
    """Along the first axis."""
    (a, b, c), (d, e, f) = first, second
    return torch.stack([b * f - c * e, c * d - a * f, a * e - b * d])


def nearest(triangles: Triangles, height: int, width: int, near: float) -> Tensor:
    """For each point at whole (x, y), a key for `face_and_nearness`, or 0 where nothing is."""
    first_row, row_counts = _rows(triangles, height, near)
    crossings = _crossings(triangles)
    keys = torch.zeros(height * width, dtype=torch.int64, device=crossings.device)
    for face, y in _runs(first_row, row_counts):
        slope, offset, side, nearness = pick(crossings, face).view(4, 3, -1)
        rows = y.float()
        x = offset.addcmul_(slope, rows)
        left = x.minimum(side).amax(0).clamp_(0, width).ceil_()
        right = x.maximum(side).amin(0).clamp_(0, width).ceil_()
        step, at_zero = nearness[0], nearness[2].addcmul_(nearness[1], rows)
        row_start = y * width
        for row, column in _runs(left.long(), right.sub_(left).clamp_min_(0).long()):
            inverse = at_zero.index_select(0, row).addcmul_(
                step.index_select(0, row), column.float()
            )
            inverse = torch.threshold_(inverse.neg_(), -1 / near, 1).neg_()  # too near: -1
            # Positive floats sort as their bits do, and negative ones lose to an empty point.
            key = inverse.view(torch.int32).long()
            key = torch.add(face.index_select(0, row), key, alpha=1 << 32)
            keys.scatter_reduce_(0, column.add_(row_start.index_select(0, row)), key, "amax")
    return keys.view(height, width)


def face_and_nearness(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The face's index, and 1 / z."""
    return (keys & 0xFFFFFFFF).int(), (keys >> 32).int().view(torch.float32)


def _rows(triangles: Triangles, height: int, near: float) -> tuple[Tensor, Tensor]:
    """The first row that each triangle may reach, and how many."""
    _, y, z = triangles.corners
    y, cut = y / z, z.amin(0) < near
    top = y.amin(0).sub_(_ROUNDING).masked_fill_(cut, 0).clamp_(0, height).ceil_()
    end = y.amax(0).add_(_ROUNDING).masked_fill_(cut, height).clamp_(0, height).ceil_()
    unseen = (z.amax(0) < near) | (triangles.volume == 0)
    return top.long(), end.sub_(top).masked_fill_(unseen, 0).long()


def _crossings(triangles: Triangles) -> Tensor:
    """12 x F: each edge's x as a slope and an offset in y, the side it bounds, and 1 / z."""
    a, b, c = triangles.edges
    a = torch.where(a == 0, 1e-12 * (b + 1e-6 * c), a)  # a level edge is tilted by a hair
    side = (a.sign() * triangles.volume.sign()).mul_(_FAR_AWAY)  # positive for a left edge
    lines = torch.cat([-b / a, -c / a, side, triangles.plane / triangles.volume])
    return lines.nan_to_num_(0, _FAR_AWAY, -_FAR_AWAY)


def _runs(firsts: Tensor, counts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Every (i, firsts[i] + k) with k below counts[i], about CHUNK at a time."""
    ends = counts.cumsum(0)
    origins = firsts + counts - ends
    chunk = CHUNK if ends.is_cpu else 64 * CHUNK  # a GPU waits for the CPU between chunks
    marks = torch.arange(0, int(ends[-1]), chunk, device=ends.device)
    cuts = torch.searchsorted(ends, marks, right=True).unique().tolist()
    for low, high in pairwise([*cuts, len(counts)]):
        first, last = int(ends[low] - counts[low]), int(ends[high - 1])
        # This is `repeat_interleave`, in a third of its time.
        steps = ends.new_zeros(last - first + 1)
        steps.scatter_add_(0, ends[low:high] - first, ends.new_ones(1).expand(high - low))
        owner = steps[:-1].cumsum(0).add_(low)
        numbers = torch.arange(first, last, device=ends.device)
        yield owner, numbers.add_(origins.index_select(0, owner))
