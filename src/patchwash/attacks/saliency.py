"""Papernot et al., "The Limitations of Deep Learning in Adversarial Settings" (2016)."""

from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.hunt import Hunt
from patchwash.attacks.job import Options, job_for
from patchwash.attacks.linearised import TINY, pixel_gains, shortest_step, top_pixels
from patchwash.attacks.minimum_norm import minimise
from patchwash.attacks.result import Result
from patchwash.attacks.victim import Model

_BOLDNESS = 0.5  # the share of the gap that one step's new pixels may promise to close
_OPENING, _GROWTH = 2, 0.2  # a flat gradient adds at most these pixels, and this share
_INSET = 0.15  # a robust model ignores faint changes to black, so its gradient there is empty
_OVERSHOOT = 0.1


def jsma(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    steps: int = 100,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Change the most salient pixels, a few more at each step, until the model is fooled.

    Saliency is what a pixel can add to the wanted class's lead, by going up or down. That takes
    two passes, where the paper takes the Jacobian and searches all pairs of pixels.
    """
    with job_for(model, images, labels, target, **options) as job:
        return minimise(job, "l0", steps, _search)


def _search(hunt: Hunt) -> Tensor:
    current = hunt.originals
    used = torch.zeros_like(current[:, :1], dtype=torch.bool)
    for step, _ in enumerate(hunt.schedule(), 1):
        gap, _, fooled = hunt.probe(current)
        hunt.active &= ~fooled
        if not hunt.active.any():
            break
        gradient = hunt.probe(current.where(used, current.clamp(_INSET, 1 - _INSET))).gradient
        saliency, spent = pixel_gains(current, gradient).masked_fill_(used, 0), used.sum((1, 2, 3))
        needed = gap / saliency.amax((1, 2, 3)).clamp_min(TINY)
        overdue = used[0].numel() ** (step / hunt.steps) - spent  # the last step may use them all
        count = (_BOLDNESS * needed).minimum(_OPENING + _GROWTH * spent).maximum(overdue)
        new = top_pixels(saliency, count.long().clamp_min(1)) & (saliency > 0)
        used |= new
        # This saturates the pixels while they are too few, and refines them once they suffice.
        move = shortest_step(current, gradient * new, gap + _OVERSHOOT * hunt.first_gap, "linf")
        current = (current + move).clamp_(0, 1)
    return current
