"""Andriushchenko, Croce, Flammarion and Hein, "Square Attack" (2020)."""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.cells import random_signs
from patchwash.attacks.inquiry import Inquiry, asking
from patchwash.attacks.job import Options
from patchwash.attacks.oracle import BlackBox
from patchwash.attacks.result import Result
from patchwash.errors import check_at_least
from patchwash.threats.ball import Ball, parse_norm, per_image, size_of

#: The square's area halves after these shares of the queries.
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_FIRST_TILES = 5

Window = tuple[slice, slice, slice, slice]


def square(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    queries: int = 5000,
    first_area: float = 0.8,
    norm: str | float = "linf",
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Random search from scores: redraw the change in one square, and keep it if it helps.

    The squares shrink from `first_area` of the image to 1/512 of that as the queries run out.
    """
    check_at_least(0, first_area=first_area)
    with asking(model, images, labels, target, **options) as (job, oracle):
        ball = Ball(eps, parse_norm(norm), job.eight_bit)
        inquiry = Inquiry(job, oracle, queries)
        inquiry.begin(ball.finish(job.originals, job.batch.images))
        if eps > 0 and inquiry.affords():
            steps, pixels = inquiry.left, images.shape[2:].numel()
            areas = [first_area / 2 ** bisect_left(_HALVINGS, n / steps) for n in range(steps - 1)]
            sides = [round(math.sqrt(min(area, 1) * pixels)) for area in areas]
            (_search_corners if ball.norm == "linf" else _search_sphere)(inquiry, ball, sides)
        return inquiry.result(ball.norm)


def _search_corners(inquiry: Inquiry, ball: Ball, sides: list[int]) -> None:
    generator, (_, channels, height, width) = inquiry.job.generator, inquiry.originals.shape
    low, high = (
        ball.finish(ball.project(inquiry.originals + way, inquiry.originals), inquiry.open.images)
        for way in (-1, 1)
    )
    current = high.where(random_signs((channels, 1, width), generator).to(low) > 0, low)
    margin, won = inquiry.offer(current[:, None])
    for side in sides:
        current, margin, low, high = inquiry.close(won[:, 0], current, margin, low, high)
        if not inquiry.affords():
            break
        window = _window(max(1, min(side, max(height, width) - 1)), current, generator)
        up = random_signs((channels, 1, 1), generator).to(low) > 0
        old, new = current[window].clone(), high[window].where(up, low[window])
        # No query is wasted on a square that is there already.
        same = (new == old).flatten(1).all(1)
        current[window] = high[window].where(up ^ per_image(same), low[window])
        tried, won = inquiry.offer(current[:, None])
        worse = ~(tried <= margin.nan_to_num(math.inf))
        current[window], margin = old.where(per_image(worse), current[window]), margin.fmin(tried)


def _search_sphere(inquiry: Inquiry, ball: Ball, sides: list[int]) -> None:
    generator, (_, channels, height, width) = inquiry.job.generator, inquiry.originals.shape
    radius = ball.radius(inquiry.originals)

    def attempt(change: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale = radius / size_of(change, "l2").clamp_min(1e-30)
        moved = inquiry.originals.addcmul(change, per_image(scale)).clamp_(0, 1)
        margin, won = inquiry.offer(ball.finish(moved, inquiry.open.images)[:, None])
        return moved - inquiry.originals, margin, won

    current, side = torch.zeros_like(inquiry.originals), max(1, min(height, width) // _FIRST_TILES)
    for top in range(height % side // 2, height - side + 1, side):
        for left in range(width % side // 2, width - side + 1, side):
            tile = current[:, :, top : top + side, left : left + side]
            tile += _random_dipole(tile, generator)
    current, margin, won = attempt(current)
    for side in sides:
        current, margin = inquiry.close(won[:, 0], current, margin)
        if not inquiry.affords():
            break
        # One square is redrawn, with what it held, what another held and what clipping took.
        gains, loses = (_window(max(3, side | 1), current, generator) for _ in range(2))
        change, before = current.clone(), _energy(current)
        new = _unit_per_channel(change[gains]) + _random_dipole(change[gains], generator)
        change[gains] = change[loses] = 0
        spare = (radius**2 - before.sum(1, True)).clamp_min(0) / channels
        change[gains] = _unit_per_channel(new) * (spare + before - _energy(change)).relu().sqrt()
        change, tried, won = attempt(change)
        worse = ~(tried <= margin.nan_to_num(math.inf))
        current, margin = current.where(per_image(worse), change), margin.fmin(tried)


def _window(side: int, images: Tensor, generator: torch.Generator) -> Window:
    top, left = (
        int(draw * max(1, size - side + 1))
        for draw, size in zip(
            torch.rand(2, generator=generator).tolist(), images.shape[2:], strict=True
        )
    )
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _energy(change: Tensor) -> Tensor:
    return change.square().sum((2, 3), True)


def _unit_per_channel(change: Tensor) -> Tensor:
    return change / _energy(change).sqrt().clamp_min(1e-30)


def _random_dipole(window: Tensor, generator: torch.Generator) -> Tensor:
    _, channels, height, width = window.shape
    signs = random_signs((channels + 1, 1, 1), generator)
    shape = _dipole(height, width) if signs[0] > 0 else _dipole(width, height).T
    return (signs[1:] * shape).to(window)


@lru_cache(64)
def _dipole(height: int, width: int) -> Tensor:
    """The paper's eta: a peak above a trough, each a pile of ever smaller rectangles."""
    halves = []
    for rows, sign in ((height // 2, 1), (height - height // 2, -1)):
        down, across = ((torch.arange(size) - size // 2).abs() for size in (rows, width))
        layers = torch.arange(max(rows, width) // 2 + 1, 0, -1)
        pile = (1 / layers.square()).cumsum(0).flip(0)[down[:, None].maximum(across)]
        halves.append(sign * pile / pile.norm())
    both = torch.cat(halves)
    return both / both.norm()
