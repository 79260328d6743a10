"""Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool" (2016)."""

from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.hunt import Hunt
from patchwash.attacks.job import Options, job_for
from patchwash.attacks.linearised import dot, shortest_step
from patchwash.attacks.minimum_norm import minimise
from patchwash.attacks.result import Result
from patchwash.attacks.victim import Model
from patchwash.threats.ball import parse_norm, per_image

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
    gains is measured once, near the image, so that a step costs one gradient. The path bends, so it
    sets out once more, straight for the plane that it crossed.
    """
    with job_for(model, images, labels, target, **options) as job:
        return minimise(job, parse_norm(norm), steps, _search)


def _search(hunt: Hunt) -> Tensor:
    current = originals = hunt.originals
    crossed = torch.zeros_like(hunt.active)
    for _ in hunt.schedule():
        gap, gradient, fooled = hunt.probe(current)
        hunt.active &= ~(fooled & crossed)
        crossed |= fooled
        start = originals.where(per_image(fooled), current)
        whole_way = gap + dot(gradient, originals - current) + _OVERSHOOT * hunt.first_gap
        gap = whole_way.where(fooled, hunt.stride(gap, _OVERSHOOT))
        current = (start + shortest_step(start, gradient, gap, hunt.norm)).clamp_(0, 1)
    return current
