"""Chen et al., "ZOO: Zeroth Order Optimization Based Black-box Attacks" (2017)."""

import math
from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.cells import enlarge, grid_for
from patchwash.attacks.inquiry import NearestInquiry, asking
from patchwash.attacks.job import Options
from patchwash.attacks.oracle import BlackBox
from patchwash.attacks.result import Result
from patchwash.threats.ball import per_image, unit

_STAGES = ((0.25, 0.04), (0.5, 0.2), (1, 1))  # the grid's side, up to this share of the queries
_SWEEPS = 2  # the finest grid has so few cells that each could be measured this often
_PROBE = 0.02
_NEW_SHARE = 0.6  # of a measurement, against the one before: full steps would oscillate
_COORDINATES = 16  # for each step
_LAST_STEPS = 8  # only settle on the boundary
_OVERSHOOT = 0.01
_MOST_GROWTH = 1.5


def zoo(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    queries: int = 5000,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """The least L2 change from scores, by finite differences in a few coordinates at a time.

    Newton's step for `|change|^2 + c * margin` sets a coordinate to `-c / 2` times its slope. So
    the change is a multiple of the measured slopes, and `c` is steered to keep it on the boundary.
    The coordinates are cells of an ever finer grid, and those that matter are measured most.
    """
    with asking(model, images, labels, target, **options) as (job, oracle):
        inquiry = NearestInquiry(job, oracle, queries)
        margin = inquiry.begin(inquiry.stored(job.originals))
        if not inquiry.affords(2):
            return inquiry.result()
        current, total = inquiry.originals, inquiry.left
        last_steps = min(_LAST_STEPS, total // 4)
        finest = min(math.sqrt(total / _SWEEPS / images.shape[1]), max(images.shape[2:]))
        slopes, length = torch.zeros_like(current[:, :, :1, :1]), torch.zeros_like(margin)
        won = torch.zeros_like(margin, dtype=torch.bool)
        for side, share in _STAGES:
            grid = grid_for(images, side * finest)
            slopes = torch.nn.functional.interpolate(slopes, grid[1:])
            cell_of = enlarge(torch.arange(math.prod(grid)).view(1, *grid), current).long()
            waited = torch.full_like(slopes, total).flatten(1)
            while inquiry.left > total * (1 - share):
                count = min(_COORDINATES, waited.shape[1], inquiry.left - last_steps - 1)
                if count > 0:
                    chosen = _most_wanted(slopes.flatten(1), waited, count, job.generator)
                    measured = _measure(inquiry, current, margin, cell_of, chosen)
                    old = slopes.flatten(1).gather(1, chosen)
                    new = old.lerp(measured, _NEW_SHARE).where(old != 0, measured)
                    slopes.flatten(1).scatter_(1, chosen, new)
                    waited.add_(1).scatter_(1, chosen, 0)
                current, length = _step(
                    inquiry, enlarge(slopes, current), current, margin, length, won
                )
                margin, won = (each[:, 0] for each in inquiry.offer(current[:, None]))
        return inquiry.result()


def _most_wanted(slopes: Tensor, waited: Tensor, count: int, generator: torch.Generator) -> Tensor:
    importance = slopes.abs() + slopes.abs().mean(1, True).clamp_min(1e-30)
    luck = 1 + torch.rand(slopes.shape[1], generator=generator).to(slopes)
    return (importance * waited * luck).topk(count).indices


def _measure(
    inquiry: NearestInquiry, current: Tensor, margin: Tensor, cell_of: Tensor, chosen: Tensor
) -> Tensor:
    """The mean slope over each chosen cell's pixels, for one query each."""
    slopes = []
    for part in inquiry.chunks(chosen.shape[1]):
        inside = (cell_of == chosen[:, part, None, None, None]).to(current.dtype)
        bright = (inside.flatten(2) @ (current - 0.5).flatten(1)[..., None]) > 0
        nudge = torch.where(bright, -_PROBE, _PROBE).to(current)[..., None, None]
        probes = current[:, None].addcmul(inside, nudge).clamp_(0, 1)
        rise = inquiry.probe(probes)[0] - margin[:, None]
        slopes.append(rise / probes.sub_(current[:, None]).sum((2, 3, 4)))
    return torch.cat(slopes, 1).nan_to_num_(0, 0, 0)


def _step(
    inquiry: NearestInquiry,
    slopes: Tensor,
    current: Tensor,
    margin: Tensor,
    length: Tensor,
    won: Tensor,
) -> tuple[Tensor, Tensor]:
    """Go as far against the slopes as they say the boundary is."""
    originals = inquiry.originals
    way = unit(slopes * torch.where(slopes > 0, originals > 0, originals < 1)).neg_()
    reached = originals.addcmul(way, per_image(length))
    expected = margin + (slopes * (inquiry.stored(reached.clamp(0, 1)) - current)).sum((1, 2, 3))
    fall = -(slopes * way * ((reached >= 0) & (reached <= 1))).sum((1, 2, 3))
    wanted = (length + (expected / fall).nan_to_num(0)) * (1 + _OVERSHOOT * ~won)
    bounded = wanted.clamp(length / _MOST_GROWTH, length * _MOST_GROWTH)
    length = bounded.where(length > 0, wanted).clamp(0, math.sqrt(originals[0].numel()))
    return inquiry.stored(originals.addcmul(way, per_image(length)).clamp_(0, 1)), length
