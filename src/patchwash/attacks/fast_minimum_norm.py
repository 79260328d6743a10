"""Pintor, Roli, Brendel and Biggio, "Fast Minimum-norm Adversarial Attacks" (2021)."""

import math
from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.hunt import Hunt, Probe
from patchwash.attacks.job import Options, job_for
from patchwash.attacks.linearised import TINY, Trust, movable, slope, top_pixels
from patchwash.attacks.minimum_norm import minimise
from patchwash.attacks.result import Result
from patchwash.attacks.victim import Model
from patchwash.threats.ball import Norm, parse_norm, per_image, size_of, unit

_FIRST_STEP = {"l2": 1.5, "linf": 3, "l0": 16}  # in radii; for L0, in the range of a pixel
_FIRST_GAMMA = {"l2": 0.2, "linf": 0.2, "l0": 0.5}
_LAST_STEP, _LAST_GAMMA = 0.02, 0.001
_MOMENTUM = {"l2": 0.3, "linf": 0.3, "l0": 0.8}


def fmn(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    norm: str | float = "l2",
    steps: int = 100,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Projected descent in a ball that shrinks while the model is fooled, and grows while not.

    Steps follow each image's ball and the model's curvature, so there is no step size to tune.
    """
    with job_for(model, images, labels, target, **options) as job:
        return minimise(job, parse_norm(norm, ("l2", "linf", "l0")), steps, _search)


def _search(hunt: Hunt) -> Tensor:
    norm, current, trust = hunt.norm, hunt.originals, Trust(hunt.originals)
    radius, heading = torch.zeros_like(hunt.first_gap), torch.zeros_like(current)
    for cosine in hunt.schedule():
        probe = hunt.probe(current)
        radius = _adapt(radius, _LAST_GAMMA + _FIRST_GAMMA[norm] * cosine, hunt, current, probe)
        gradient = unit(probe.gradient)
        heading = gradient.add(heading, alpha=_MOMENTUM[norm])
        rate = _FIRST_STEP[norm] * (_LAST_STEP + cosine) * trust.after(gradient)
        if norm == "l0":
            move = heading * per_image(rate / size_of(heading, "linf").clamp_min(TINY))
        else:
            length = radius if norm == "l2" else radius * math.sqrt(current[0].numel())
            move = unit(movable(current, heading)) * per_image(rate * length)
        current = _project(current - move, hunt.originals, radius, norm)
    return current


def _adapt(radius: Tensor, gamma: float, hunt: Hunt, current: Tensor, probe: Probe) -> Tensor:
    least = 1 if hunt.norm == "l0" else 1e-6
    change = (gamma * radius).clamp_min(least)
    smaller, larger = (radius - change).minimum(hunt.best_size), radius + change
    if not hunt.found.all():
        ahead = probe.gap / slope(current, probe.gradient, hunt.norm)
        boundary = size_of(current - hunt.originals, hunt.norm) + ahead
        larger = larger.where(hunt.found, larger.maximum(boundary))
    if hunt.norm == "l0":
        larger = larger.minimum(hunt.best_size - 1)
    widest = size_of(torch.ones_like(current[:1]), hunt.norm)
    return smaller.where(probe.fooled, larger).clamp_min(least).minimum(widest)


def _project(images: Tensor, originals: Tensor, radius: Tensor, norm: Norm) -> Tensor:
    boxed = images.clamp(0, 1)
    change = boxed - originals
    if norm == "l0":  # keep the pixels that bring the result nearest to `images`
        nearer = (change * (2 * (images - originals) - change)).sum(1, keepdim=True)
        return boxed.where(top_pixels(nearer, radius.long()), originals)
    if norm == "linf":
        return originals + change.clamp_(-per_image(radius), per_image(radius))
    shrink = (radius / size_of(change, "l2").clamp_min(TINY)).clamp_max(1)
    return originals.addcmul(change, per_image(shrink))
