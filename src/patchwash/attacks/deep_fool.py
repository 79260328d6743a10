"""Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool" (2016)."""

from typing import Unpack

from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.hunt import Hunt
from patchwash.attacks.job import Options, job_for
from patchwash.attacks.linearised import shortest_step
from patchwash.attacks.minimum_norm import minimise
from patchwash.attacks.result import Result
from patchwash.attacks.victim import Model
from patchwash.threats.ball import parse_norm

_OVERSHOOT = 0.02


def deepfool(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    norm: str | float = "l2",
    steps: int = 50,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Step towards the nearest linearised boundary until one is crossed.

    Without a target, up to nine wrong classes compete, one for every five `steps`. How steeply each
    gains is measured once, near the image, so that a step costs one gradient.
    """
    with job_for(model, images, labels, target, **options) as job:
        return minimise(job, parse_norm(norm), steps, _search)


def _search(hunt: Hunt) -> Tensor:
    current = hunt.originals
    for _ in hunt.schedule():
        gap, gradient, fooled = hunt.probe(current)
        hunt.active &= ~fooled
        step = shortest_step(current, gradient, hunt.stride(gap, _OVERSHOOT), hunt.norm)
        current = (current + step).clamp_(0, 1)
    return current
