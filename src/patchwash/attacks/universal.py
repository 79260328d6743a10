"""Moosavi-Dezfooli et al., "Universal Adversarial Perturbations" (2017)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.deep_fool import deepfool
from patchwash.attacks.descent import Descent, Found
from patchwash.attacks.goals import Fool, Outcome
from patchwash.attacks.job import Options, job_for
from patchwash.attacks.result import Result
from patchwash.attacks.rules import AnnealedSteepest
from patchwash.attacks.victim import Model, Through, Victim, judge_logits
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float
from patchwash.threats.ball import parse_norm, size_of, unit
from patchwash.threats.shift import Shift

_FIRST_STEP = {"linf": 1, "l2": 0.5}  # in radii
_LOW_ENOUGH, _TAIL = 0.05, 0.05  # a chance of the true class; the weight of confident images


@dataclass(frozen=True)
class UniversalResult(Result):
    perturbation: Tensor  #: C x H x W: add it, then clamp to [0, 1]
    held_out: Tensor  #: per image: the training never saw it
    fooling_rate: float  #: on the held-out images; NaN without any


class Spectrum(NamedTuple):
    """Singular values, the largest first."""

    normals: Tensor
    random: Tensor


class Trial(NamedTuple):
    """What a perturbation did to each image."""

    images: Tensor
    success: Tensor  #: the answer is wrong, or is the target
    eligible: Tensor  #: the answer was not the target already
    fooled: Tensor  #: the answer changed, and to the target if there is one
    broken: Tensor  #: the answer is NaN


class _FoolMany(Fool):
    """Without a target, the loss is a clipped cross-entropy, which gives up on hard images.

    Two classes pull in opposite directions, and a convex loss would settle for no change at all.
    """

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        loss, met = super().assess(outcome)
        if outcome.targets is None:
            chance = -torch.expm1(-loss)
            loss = (chance + _LOW_ENOUGH).log() + _TAIL * loss.log1p()
        return loss, met


def universal_perturbation(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    norm: str | float = "linf",
    target: int | None = None,
    steps: int = 200,
    batch_size: int = 16,
    held_out: float = 0.2,
    **options: Unpack[Options],
) -> UniversalResult:
    """Train one change for all images, by descent on batches in place of the paper's DeepFool.

    A random share `held_out` of the images is kept from the training. `fooling_rate` is the share
    of those whose answer changes or, with a target, changes to it.
    """
    if not 0 <= held_out < 1:
        raise PatchwashError(f"held_out must be a share from 0 to below 1, not {held_out}")
    with job_for(model, images, labels, target, **options) as job:
        batch, threat = job.batch, Shift(eps, parse_norm(norm), job.eight_bit)
        order = torch.randperm(len(batch), generator=job.generator).to(images.device)
        training = order[min(math.ceil(held_out * len(batch)), len(batch) - 1) :]
        seen = torch.zeros_like(batch.labels)

        def fetch(rows: Tensor) -> Batch:
            rows = training[rows.to(seen.device)]
            seen.index_add_(0, rows, torch.ones_like(rows))
            return batch[rows]

        found = train_perturbation(
            job.victim, threat, fetch, len(training), steps, batch_size, job.generator, job.through
        )
        trial = try_perturbation(job.victim, threat, found.parameters, batch)
        unseen = ~torch.isin(batch.rows(), training)
        return UniversalResult(
            images=trial.images,
            success=trial.success,
            distance=size_of(as_float(trial.images) - job.originals, threat.norm),
            queries=seen * job.victim.samples + 2,
            inconclusive=~trial.success & (trial.broken | (found.blind & (eps > 0))),
            perturbation=found.parameters[0],
            held_out=unseen,
            fooling_rate=trial.fooled[unseen & trial.eligible].double().mean().item(),
        ).checked()


def train_perturbation(
    victim: Victim,
    threat: Shift,
    fetch: Callable[[Tensor], Batch],
    count: int,
    steps: int,
    batch_size: int,
    generator: torch.Generator,
    through: Through = "bpda",
    on_step: Callable[[int], None] | None = None,
) -> Found:
    """The training alone, inside a session, on `count` images that `fetch` reads as needed."""
    check_at_least(1, steps=steps, batch_size=batch_size)
    start = threat.init(as_float(fetch(torch.tensor([0])).images), generator)
    size = _FIRST_STEP[threat.norm] * threat.radius(start)
    descent = Descent(victim, threat, _FoolMany(), steps, size, through, on_step, AnnealedSteepest)
    return descent.in_expectation(
        start, lambda: fetch(torch.randint(count, (batch_size,), generator=generator)), generator
    )


def try_perturbation(victim: Victim, threat: Shift, perturbation: Tensor, batch: Batch) -> Trial:
    """Judge a perturbation on the real pipeline, inside a session."""
    images = threat.added(perturbation, batch.images)
    before, after = victim.logits(batch.images), victim.logits(images)
    success, broken = judge_logits(after, images, batch)[1], after.isnan().any(2).any(0)
    if batch.targets is None:
        changed = (after.argmax(2) != before.argmax(2)).all(0) & ~broken
        return Trial(images, success, torch.ones_like(success), changed, broken)
    eligible = ~judge_logits(before, images, batch)[1]
    return Trial(images, success, eligible, success & eligible, broken)


def boundary_spectrum(
    model: Model, images: Tensor, labels: Classes, *, steps: int = 50, **options: Unpack[Options]
) -> Spectrum:
    """The singular values of the boundary's unit normals, and of as many random unit vectors.

    The normals are DeepFool's changes to the images that the model gets right. The faster their
    values fall, the fewer directions a universal perturbation needs.
    """
    result = deepfool(model, images, labels, steps=steps, **options)
    crossed = result.success & (result.distance > 0)
    if not crossed.any():
        raise PatchwashError("no boundary was found: every image is misclassified or withstood")
    normals = as_float(result.images[crossed]) - as_float(images.detach()[crossed])
    generator = torch.Generator().manual_seed(options.get("seed", 0))
    noise = torch.randn(normals.shape, generator=generator).to(normals)
    # The tall form is several times quicker.
    return Spectrum(*(torch.linalg.svdvals(unit(each).flatten(1).T) for each in (normals, noise)))
