"""Athalye et al., "Synthesizing Robust Adversarial Examples" (2018), in two dimensions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.descent import Descent
from patchwash.attacks.goals import Fool
from patchwash.attacks.result import Result
from patchwash.attacks.victim import Model, Victim
from patchwash.errors import check_at_least
from patchwash.images import as_float
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose
from patchwash.threats.picture import Picture

_POSE = Pose(rotation=15, shift=0.05, scale=(0.9, 1.2), perspective=0.1, bilinear=True)
_CAMERA = Camera()
_TRIALS = 16


@dataclass(frozen=True)
class EotResult(Result):
    survival: Tensor  #: the share of fresh transformations under which the attack still works


def eot_image(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    target: Classes | None = None,
    eps: float = 16 / 255,
    lab_weight: float = 0.05,
    steps: int = 100,
    samples: int = 4,
    pose: Pose = _POSE,
    camera: Camera | None = _CAMERA,
    defense: nn.Module | None = None,
    seed: int = 0,
) -> EotResult:
    """Change whole images so that they fool the model from many poses, while looking the same.

    Each step averages `samples` transformations. No value moves by more than `eps`.
    """
    check_at_least(0, eps=eps, lab_weight=lab_weight, steps=steps)
    check_at_least(1, samples=samples)
    batch, victim = Batch.checked(images, labels, target), Victim.of(model, defense)
    threat = Picture(eps, pose=pose, camera=camera, lab_weight=lab_weight)
    with victim.session(seed, images.device) as generator:
        originals = as_float(batch.images)
        repeated = batch[batch.rows().repeat(samples)]
        descent = Descent(victim, threat, Fool(), steps, step_size=min(eps, 1) / 4)
        found = descent.in_expectation(originals, lambda: repeated, generator)
        changed = found.parameters.to(images.dtype)
        success = victim.judge(changed, batch)[1]
        survival = torch.zeros(len(batch), device=images.device)
        for _ in range(_TRIALS):
            draws = threat.draw(len(batch), generator, images.device)
            seen = threat.apply(as_float(changed), originals, batch.labels, draws)
            survival += victim.judge(seen.images, batch)[1] / _TRIALS
        result = EotResult(
            images=changed,
            success=success,
            distance=(as_float(changed) - originals).abs().amax((1, 2, 3)),
            queries=found.queries + 1 + _TRIALS,
            inconclusive=~success & found.blind & (eps > 0),
            survival=survival,
        )
    return result.checked()
