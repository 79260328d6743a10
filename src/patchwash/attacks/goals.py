"""What an attacker wants: a loss to lower and a test of success, both per image."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Outcome:
    """One batch of attacked images, and what each model of an ensemble made of them."""

    images: Tensor
    mask: Tensor
    logits: Tensor  #: models x N x classes
    labels: Tensor
    targets: Tensor | None


class Goal(ABC):
    @abstractmethod
    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        """Each image's loss, and whether the goal is met there."""


class Fool(Goal):
    """Make every model give the target or, without one, any class but the true one.

    The loss is a soft form of the logit margin: unlike cross-entropy on the true label, its
    gradient does not vanish on confident images and does fade on those already won.
    """

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        logits, targeted = outcome.logits, outcome.targets is not None
        classes = outcome.labels if outcome.targets is None else outcome.targets
        index = classes.expand(len(logits), -1)[..., None]
        lead = logits.gather(2, index)[..., 0] - logits.scatter(2, index, -torch.inf).logsumexp(2)
        loss = functional.softplus(-lead if targeted else lead).mean(0)
        met = ((logits.argmax(2) == classes) == targeted) & ~logits.isnan().any(2)
        return loss, met.all(0)


@dataclass(frozen=True)
class Hide(Goal):
    """Keep a cleaner's score under 0 wherever the attacker reached."""

    score: Callable[[Tensor], Tensor]

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        score, mask = self.score(outcome.images), outcome.mask
        loss = (functional.softplus(score + 1) * mask).sum((1, 2, 3))
        hidden = (score.detach() * mask).amax((1, 2, 3)) <= 0
        return loss / mask.sum((1, 2, 3)).clamp_min(1), hidden


@dataclass(frozen=True)
class AllOf(Goal):
    """Weighted goals: the losses add, and success needs every one."""

    parts: tuple[tuple[float, Goal], ...]

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        losses, met = zip(*(goal.assess(outcome) for _, goal in self.parts), strict=True)
        weighted = [weight * loss for (weight, _), loss in zip(self.parts, losses, strict=True)]
        return torch.stack(weighted).sum(0), torch.stack(met).all(0)
