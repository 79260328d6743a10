"""What an attacker wants: a loss to lower and a test of success, both per image."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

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

    @property
    def differentiable(self) -> bool:
        return self.logits.requires_grad


def lead_of(classes: Tensor, logits: Tensor, soft: bool = True) -> Tensor:
    """Each image's class over its best rival or, if `soft`, over all rivals together."""
    index = classes.expand(logits.shape[:-1])[..., None]
    rivals = logits.scatter(-1, index, -torch.inf)
    return logits.gather(-1, index)[..., 0] - (rivals.logsumexp(-1) if soft else rivals.amax(-1))


class Goal(ABC):
    @abstractmethod
    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        """Each image's loss, and whether the goal is met there."""

    def achieved(self, outcome: Outcome) -> Tensor:
        """The verdict on the real pipeline's outcome, where means to the end no longer count."""
        return Fool().assess(outcome)[1]


class Fool(Goal):
    """Make every model give the target or, without one, any class but the true one.

    The loss is a soft form of the logit margin: unlike cross-entropy on the true label, its
    gradient does not vanish on confident images and does fade on those already won.
    """

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        logits, targeted = outcome.logits, outcome.targets is not None
        classes = outcome.labels if outcome.targets is None else outcome.targets
        lead = lead_of(classes, logits)
        loss = functional.softplus(-lead if targeted else lead).mean(0)
        met = ((logits.argmax(2) == classes) == targeted) & ~logits.isnan().any(2)
        return loss, met.all(0)


@dataclass(frozen=True)
class LogitRatio(Goal):
    """The targeted DLR loss of Croce and Hein (2020), which no scaling of the logits changes."""

    past_all: bool = False  #: the target must overtake every class, and not only the true one

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        logits, rows = outcome.logits, torch.arange(len(outcome.labels))
        assert outcome.targets is not None
        if self.past_all:
            loss = -lead_of(outcome.targets, logits, soft=False)
        else:
            loss = logits[:, rows, outcome.labels] - logits[:, rows, outcome.targets]
        if logits.shape[2] >= 4:
            top = logits.topk(4).values
            loss = loss / (top[..., 0] - top[..., 2:].mean(2) + 1e-12)
        return loss.mean(0), self.achieved(outcome)


@dataclass(frozen=True)
class Lure(Goal):
    """Head for the targets as `inner` does, although any wrong answer counts as a success."""

    inner: Goal
    any_will_do: bool = False  #: stop at the first wrong answer

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        loss, met = self.inner.assess(outcome)
        return loss, self.achieved(outcome) if self.any_will_do else met

    def achieved(self, outcome: Outcome) -> Tensor:
        return super().achieved(replace(outcome, targets=None))


@dataclass(frozen=True)
class Hide(Goal):
    """Keep a cleaner's score under 0 wherever the attacker reached."""

    score: Callable[[Tensor], Tensor]

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        loss, found = self.exposure(outcome)
        return loss, found == 0

    def exposure(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        """Each image's loss, and the share of the attacker's pixels that is found."""
        score, mask = self.score(outcome.images), outcome.mask
        shares = mask / mask.sum((1, 2, 3), True).clamp_min(1)
        loss = (functional.softplus(score + 1) * shares).sum((1, 2, 3))
        return loss, (~(score <= 0) * shares).sum((1, 2, 3))


@dataclass(frozen=True)
class AllOf(Goal):
    """Weighted goals: the losses add, and success needs every one."""

    parts: tuple[tuple[float, Goal], ...]

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        losses, met = zip(*(goal.assess(outcome) for _, goal in self.parts), strict=True)
        weighted = [weight * loss for (weight, _), loss in zip(self.parts, losses, strict=True)]
        return torch.stack(weighted).sum(0), torch.stack(met).all(0)
