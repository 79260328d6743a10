"""Descent inside a norm ball, on gradients that are estimated from pairs of scores."""

import math
from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.cells import enlarge, grid_for, random_signs
from patchwash.attacks.inquiry import Inquiry, asking
from patchwash.attacks.job import Options
from patchwash.attacks.oracle import BlackBox
from patchwash.attacks.result import Result
from patchwash.attacks.rules import Adam
from patchwash.errors import check_at_least
from patchwash.threats.ball import Ball, parse_norm, per_image

_LEAST_CELLS = 12
_BANDITS_STEP = 0.1  # of the radius, at first
_MEMORY = 0.998  # of the prior, from one pair of queries to the next
_CHECK_EVERY = 8  # steps of Bandits, since the iterate itself costs a query


def spsa(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    queries: int = 5000,
    samples: int = 16,
    cells: int | None = None,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Adam in an L-infinity ball, on differences along random signs. Uesato et al. (2018).

    A step averages `samples` pairs of queries. The signs lie on a grid of `cells` a side.
    """
    check_at_least(1, samples=samples, cells=cells)
    with asking(model, images, labels, target, **options) as (job, oracle):
        ball, inquiry = Ball(eps, "linf", job.eight_bit), Inquiry(job, oracle, queries)
        inquiry.begin(ball.finish(job.originals, job.batch.images))
        samples = min(samples, (inquiry.left - 1) // 2)
        steps = inquiry.left // (2 * samples + 1) if eps > 0 and samples > 0 else 0
        current, grid, reach = inquiry.originals, _grid(images, cells, queries), ball.radius(images)
        rule = Adam(ball, current, steps, reach)
        for step in range(steps):
            if not inquiry.affords():
                break
            gradient = torch.zeros_like(current)
            signs = random_signs((samples, *grid), job.generator)
            for part in inquiry.chunks(samples):
                noise = enlarge(signs[part], current)
                margins, rises = _differences(inquiry, current, noise * reach)
                gradient += torch.tensordot(rises, noise, 1)
            current = rule.move(current, gradient, margins, inquiry.originals, step)
            won = _check(inquiry, ball, current)
            rule.keep(~won)
            (current,) = inquiry.close(won, current)
        return inquiry.result(ball.norm)


def bandits(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    queries: int = 5000,
    cells: int | None = None,
    norm: str | float = "linf",
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Bandits with priors. Ilyas, Engstrom and Madry (2019).

    One guess at the gradient is carried from step to step (the time prior) on a grid of `cells` a
    side (the data prior). Each pair of queries explores around where it leads, and corrects it.
    Only its direction is used, so the paper's learning rate for it drops out.
    """
    check_at_least(1, cells=cells)
    with asking(model, images, labels, target, **options) as (job, oracle):
        ball, inquiry = Ball(eps, parse_norm(norm), job.eight_bit), Inquiry(job, oracle, queries)
        inquiry.begin(ball.finish(job.originals, job.batch.images))
        current, grid, radius = (
            inquiry.originals,
            _grid(images, cells, queries),
            ball.radius(images),
        )
        reach = radius if ball.norm == "linf" else radius / math.sqrt(images[0].numel())
        prior, way, step = current.new_zeros(len(current), *grid), torch.zeros_like(current), 0
        while eps > 0 and inquiry.affords(3):
            size = _BANDITS_STEP * radius * inquiry.left / queries
            noise = random_signs((1, *grid), job.generator).to(prior)
            ahead = current.sub(way, alpha=size)
            rise = _differences(inquiry, ahead, enlarge(noise * reach, current))[1]
            way = ball.steepest(enlarge(prior.mul_(_MEMORY).addcmul_(per_image(rise), noise), way))
            current, step = ball.project(current.sub(way, alpha=size), inquiry.originals), step + 1
            if step % _CHECK_EVERY == 0 or not inquiry.affords(3):
                won = _check(inquiry, ball, current)
                current, prior, way = inquiry.close(won, current, prior, way)
        return inquiry.result(ball.norm)


def _grid(images: Tensor, cells: int | None, queries: int) -> tuple[int, int, int]:
    """By default, about one cell for each pair of queries."""
    return grid_for(images, cells or max(_LEAST_CELLS, math.sqrt(queries / 2 / images.shape[1])))


def _differences(inquiry: Inquiry, centres: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's mean margin, and how much it rises from minus each offset to plus it."""
    probes = (centres[:, None] + torch.cat([offsets, -offsets])).clamp_(0, 1)
    margins = inquiry.probe(probes)[0]
    plus, minus = margins.chunk(2, 1)
    return margins.mean(1), (plus - minus).nan_to_num_(0, 0, 0)


def _check(inquiry: Inquiry, ball: Ball, current: Tensor) -> Tensor:
    return inquiry.offer(ball.finish(current, inquiry.open.images)[:, None])[1][:, 0]
