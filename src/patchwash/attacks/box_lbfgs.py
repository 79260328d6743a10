"""Szegedy et al., "Intriguing Properties of Neural Networks" (2014)."""

import math
from collections import deque
from typing import NamedTuple, Unpack

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.attacks.batch import Classes
from patchwash.attacks.hunt import Hunt, Probe
from patchwash.attacks.job import Options, job_for
from patchwash.attacks.linearised import TINY, dot, movable, slope
from patchwash.attacks.minimum_norm import minimise
from patchwash.attacks.result import Result
from patchwash.attacks.victim import Model
from patchwash.threats.ball import per_image, size_of

_FIRST_LEAD = 4  # logits are rescaled to this lead, so that the loss suits any model
_WIDENING, _LOOSENING = 4, 1.1  # a bracket on c loosens, since its rounds had not converged
_FIRST_STEP = 0.3  # of the distance to the boundary
_MEMORY = 5


class _Pair(NamedTuple):
    moved: Tensor
    turned: Tensor  #: how the gradient changed
    inverse: Tensor  #: of their product; 0 for an image whose loss was not convex there


def lbfgs(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    steps: int = 100,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Minimise c |change|^2 + cross-entropy in [0, 1], for the largest c that still fools.

    `steps` counts all gradients. Each value of c starts where the one before ended.
    """
    with job_for(model, images, labels, target, **options) as job:
        return minimise(job, "l2", steps, _search)


def _search(hunt: Hunt) -> Tensor:
    current = hunt.originals
    probe = hunt.probe(current)
    # With this c, a linear model's solution lies on the boundary.
    c = (slope(current, probe.gradient, "l2") / hunt.first_gap).square() * _FIRST_LEAD / 4
    c = c.clamp(1e-12, 1e12)
    low, high = torch.zeros_like(c), torch.full_like(c, math.inf)
    rounds = math.isqrt(hunt.steps)
    for number in range(rounds):
        current, probe = _solve(hunt, c, current, probe, len(range(number, hunt.steps, rounds)))
        low = c.where(probe.fooled, low / _LOOSENING)
        high = (high * _LOOSENING).where(probe.fooled, c)
        c = (low * high).sqrt().where(high.isfinite(), c * _WIDENING).where(low > 0, c / _WIDENING)
        c = c.clamp(1e-12, 1e12)
    return current


def _solve(hunt: Hunt, c: Tensor, current: Tensor, at: Probe, steps: int) -> tuple[Tensor, Probe]:
    """Projected L-BFGS, with a history and a line search for each image. SciPy's has no batches."""
    sharpness = _FIRST_LEAD / hunt.first_gap

    def objective(images: Tensor, probe: Probe) -> tuple[Tensor, Tensor]:
        """Divided by 2 c, which leaves it a curvature of at least 1."""
        change, lead = images - hunt.originals, probe.gap * sharpness
        pull = per_image(lead.sigmoid() * sharpness / (2 * c))
        value = dot(change, change) / 2 + functional.softplus(lead) / (2 * c)
        return value, change.addcmul(probe.gradient, pull)

    value, gradient = objective(current, at)
    ahead = at.gap.abs() / slope(current, at.gradient, "l2")
    reach = _FIRST_STEP * (size_of(current - hunt.originals, "l2") + ahead)
    scale, length = (reach / slope(current, gradient, "l2")).clamp_max(1), torch.ones_like(c)
    history: deque[_Pair] = deque(maxlen=_MEMORY)
    for _ in range(steps):
        free = movable(current, gradient).sign_().abs_()
        move = _newton_step(gradient * free, history, scale) * free * per_image(length)
        tried = (current - move.nan_to_num_(0, 0, 0)).clamp_(0, 1)
        probe = hunt.probe(tried)
        tried_value, tried_gradient = objective(tried, probe)
        moved, turned = tried - current, (tried_gradient - gradient) * free
        convex = (product := dot(moved, turned)) > TINY
        history.append(_Pair(moved, turned, (1 / product).where(convex, 0)))
        scale = (product / dot(turned, turned)).clamp_max(1).where(convex, scale)

        better = tried_value < value
        length = (2 * length).clamp_max(1).where(better, length / 2)
        current, value, gradient, *kept = (
            new.where(better if new.ndim == 1 else per_image(better), old)
            for new, old in zip(
                (tried, tried_value, tried_gradient, *probe),
                (current, value, gradient, *at),
                strict=True,
            )
        )
        at = Probe(*kept)
    return current, at


def _newton_step(gradient: Tensor, history: deque[_Pair], scale: Tensor) -> Tensor:
    """Nocedal's two-loop recursion, in place."""
    shares = []
    for moved, turned, inverse in reversed(history):
        shares.append(inverse * dot(moved, gradient))
        gradient.addcmul_(turned, per_image(shares[-1]), value=-1)
    gradient *= per_image(scale)
    for moved, turned, inverse in history:
        gradient.addcmul_(moved, per_image(shares.pop() - inverse * dot(turned, gradient)))
    return gradient
