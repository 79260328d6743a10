"""The frame around every attack that looks for the smallest change that fools a model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from patchwash.attacks.hunt import Hunt
from patchwash.attacks.job import Job
from patchwash.attacks.result import Result
from patchwash.errors import check_at_least
from patchwash.images import as_float
from patchwash.threats.ball import Norm, per_image, size_of

_CANDIDATES = 9
_STEPS_PER_CANDIDATE = 5  # each costs a backward pass, which a short search cannot spare
_TOLERANCE = 2e-3  # of the distance
_RESCALINGS = 24


def minimise(
    job: Job, norm: Norm, steps: int, search: Callable[[Hunt], Tensor], kappa: float = 0
) -> Result:
    """Run `search`, which returns its last iterate, on a pass of images at a time.

    An image that meets the goal already comes back unchanged, at distance 0. One for which nothing
    is found comes back unchanged too, but without `success` and at an infinite distance.
    """
    check_at_least(1, steps=steps)
    check_at_least(0, kappa=kappa)
    candidates = min(_CANDIDATES, steps // _STEPS_PER_CANDIDATE)
    surveys = candidates > 1 and norm != "l0" and job.batch.targets is None
    # The size of a pass depends on whether the pipeline is random, which a first search shows.
    job.victim.search_logits(as_float(job.batch.images[:1]), job.through)
    parts = []
    for span in job.batch.spans(job.victim.pass_size(job.batch.images)):
        hunt = Hunt(job, job.batch[span], norm, steps, kappa)
        if hunt.active.any():
            if surveys:
                hunt.survey(candidates)
            hunt.offer(search(hunt))
        parts.append(_conclude(hunt))
    return Result(*map(torch.cat, zip(*parts, strict=True))).checked()


def _conclude(hunt: Hunt) -> tuple[Tensor, ...]:
    """The fields of a `Result`."""
    images, success = (hunt.stored(hunt.best), hunt.found) if hunt.norm == "l0" else _rescale(hunt)
    if hunt.job.victim.is_random and len(rows := (~success).nonzero()[:, 0]):
        # Where no image wins nearly always, the closest gets one draw, as in other attacks.
        success[rows] = hunt.margins.real(images[rows], rows, once=True) < 0
    given = as_float(hunt.batch.images)
    images = images.where(per_image(success), given)
    # Rounding an image to 8 bits may touch every pixel, which is no part of the attack's count.
    distance = size_of(images - (hunt.originals if hunt.norm == "l0" else given), hunt.norm)
    return (
        images.to(hunt.batch.images.dtype),
        success,
        distance.where(success, math.inf),
        hunt.margins.queries,
        hunt.blind & ~success,
    )


def _rescale(hunt: Hunt) -> tuple[Tensor, Tensor]:
    """The least multiple of each change that, as stored, fools the real pipeline; and if any does.

    The search saw a quicker copy of the model and unrounded images, so the factor may exceed 1.
    """
    images, change = hunt.stored(hunt.best).clone(), hunt.best - hunt.originals
    widest = size_of(change, "linf")
    scale, low, low_gap = torch.ones_like(widest), torch.zeros_like(widest), hunt.first_gap
    high, high_gap, gap = torch.full_like(widest, math.inf), low.clone(), low.clone()
    unsettled = widest > 0
    for attempt in range(_RESCALINGS):
        if not len(rows := unsettled.nonzero()[:, 0]):
            break
        tried = hunt.originals[rows].addcmul(change[rows], per_image(scale[rows]))
        tried = hunt.stored(tried.clamp_(0, 1))
        gap[rows] = hunt.margins.real(tried, rows).to(gap.dtype)
        won, lost = unsettled & (gap < 0), unsettled & ~(gap < 0)
        images[won] = tried[won[rows]]
        high, high_gap = scale.where(won, high), gap.where(won, high_gap)
        low, low_gap = scale.where(lost, low), gap.where(lost, low_gap)

        crossing = low.lerp(high, (low_gap / (low_gap - high_gap)).nan_to_num(0.5))
        halve = attempt > 2 and attempt % 2  # secants alone may creep up from one side
        inside = (low + high) / 2 if halve else crossing * (1 + _TOLERANCE / 2)
        beyond = low * (1 + min(_TOLERANCE * 4 ** (attempt + 1), 3))
        scale = inside.where(high.isfinite(), beyond)
        unsettled &= (crossing < high * (1 - _TOLERANCE)).where(high.isfinite(), low * widest < 2)
    return images, high.isfinite() | (hunt.best_size == 0)
