"""Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks" (2017).

The objectives are the paper's. It solves them afresh for each constant c; here one run adjusts c
as it goes, and keeps the images in [0, 1] by projection in place of tanh.
"""

from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.hunt import Hunt
from patchwash.attacks.job import Options, job_for
from patchwash.attacks.linearised import Trust, dot, shortest_step, slope, top_pixels
from patchwash.attacks.minimum_norm import minimise
from patchwash.attacks.result import Result
from patchwash.attacks.victim import Model
from patchwash.threats.ball import parse_norm, per_image, unit

_L2_RATE, _L2_OVERSHOOT, _L2_FIRST_OVERSHOOT, _LAG_RATE = 0.8, 0.005, 0.02, 0.3
_LINF_RATE, _TAU_SHRINK, _LAST_SHARE, _MOMENTUM, _SPREAD_MOMENTUM = 0.5, 0.1, 0.02, 0.5, 0.9
_L0_RATE, _L0_OVERSHOOT, _PATIENCE = 0.3, 0.1, 4


def carlini_wagner(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    norm: str | float = "l2",
    kappa: float = 0,
    steps: int = 100,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """The smallest change with which the wrong class leads by `kappa` logits.

    `steps` counts all gradients. A wrong answer with less of a lead is no success.
    """
    chosen = parse_norm(norm, ("l2", "linf", "l0"))
    with job_for(model, images, labels, target, **options) as job:
        return minimise(job, chosen, steps, {"l2": _l2, "linf": _linf, "l0": _l0}[chosen], kappa)


def _descend(hunt: Hunt, current: Tensor, gradient: Tensor, gap: Tensor, rate: Tensor) -> Tensor:
    """A step on |change|^2 + c * gap, with the least c for which it is expected to close `gap`."""
    shrunk = current.lerp(hunt.originals, per_image(rate * hunt.found))
    gap = gap + dot(gradient, shrunk - current)
    return shrunk.add_(shortest_step(shrunk, gradient, gap, "l2")).clamp_(0, 1)


def _l2(hunt: Hunt) -> Tensor:
    current, trust = hunt.originals, Trust(hunt.originals)
    lag = torch.zeros_like(hunt.first_gap)  # by how much curvature makes the steps fall short
    for cosine in hunt.schedule():
        gap, gradient, _ = hunt.probe(current)
        gap = hunt.stride(gap, torch.where(hunt.found, _L2_OVERSHOOT * cosine, _L2_FIRST_OVERSHOOT))
        lag = (lag + _LAG_RATE * gap).clamp_min(0) * hunt.found
        rate = _L2_RATE * cosine * trust.after(unit(gradient))
        current = _descend(hunt, current, gradient, gap + lag, rate)
    return current


def _linf(hunt: Hunt) -> Tensor:
    """Adam, with a bound tau that shrinks after each success.

    The penalty on values beyond tau is taken at its limit for a small c, where it clips them.
    """
    current, tau = hunt.originals, torch.zeros_like(hunt.first_gap)
    mean, spread = torch.zeros_like(current), torch.zeros_like(current)
    for step, cosine in enumerate(hunt.schedule(), 1):
        gap, gradient, _ = hunt.probe(current)
        shrink = _TAU_SHRINK * (cosine + _LAST_SHARE)
        if not hunt.found.all():
            tau = (tau + (gap / slope(current, gradient, "linf")).maximum(shrink * tau)).clamp(0, 1)
        tau = (hunt.best_size * (1 - shrink)).where(hunt.found, tau)
        gradient = unit(gradient)
        mean.lerp_(gradient, 1 - _MOMENTUM)
        spread.lerp_(gradient.square(), 1 - _SPREAD_MOMENTUM)
        bias = (1 - _SPREAD_MOMENTUM**step) ** 0.5 / (1 - _MOMENTUM**step)
        rate, bound = 1 if step == 1 else _LINF_RATE * (cosine + _LAST_SHARE), per_image(tau)
        change = current - hunt.originals - (rate * bias * bound) * mean / (spread.sqrt() + 1e-12)
        current = (hunt.originals + change.clamp_(-bound, bound)).clamp_(0, 1)
    return current


def _l0(hunt: Hunt) -> Tensor:
    """The L2 attack, on ever fewer pixels: after each success, those that gave least are frozen.

    It freezes half of them at a time, and a smaller share whenever that proves too many.
    """
    current, trust = hunt.originals, Trust(hunt.originals)
    worth = torch.zeros_like(current[:, :1])
    allowed = torch.ones_like(worth, dtype=torch.bool)
    share, waited = torch.full_like(hunt.first_gap, 0.5), torch.zeros_like(hunt.first_gap)
    for _ in hunt.schedule():
        gap, gradient, fooled = hunt.probe(current)
        waited += 1
        stuck = hunt.found & ~fooled & (waited >= _PATIENCE)
        hunt.active &= ~(stuck & (share * hunt.best_size < 0.25))
        share = (share / 2).where(stuck, share)
        start = current
        if (prune := fooled | stuck).any():
            change = current - hunt.originals
            given = -(gradient * change).sum(1, keepdim=True)
            worth = given.where(change.any(1, keepdim=True), -torch.inf).where(
                per_image(fooled), worth
            )
            count = (hunt.best_size * (1 - share)).where(prune, 1).long().clamp_min(1)
            allowed = top_pixels(worth, count).where(per_image(prune), allowed)
            start = hunt.best.where(per_image(stuck), current).where(allowed, hunt.originals)
            waited.masked_fill_(prune, 0)
        gap = hunt.stride(gap + dot(gradient, start - current), _L0_OVERSHOOT)
        rate = _L0_RATE * trust.after(unit(gradient))
        current = _descend(hunt, start, gradient * (allowed & per_image(~stuck)), gap, rate)
    return current
