"""The attackers that flags are trained and tested against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.attacks.batch import Batch
from patchwash.attacks.fixed_budget import bim
from patchwash.attacks.goals import Goal, Outcome
from patchwash.attacks.margins import gradient_of
from patchwash.attacks.result import Result, even_if_blind
from patchwash.attacks.rules import Adam, AnnealedSteepest
from patchwash.attacks.victim import Model
from patchwash.flag.base import Flag
from patchwash.images import pass_size
from patchwash.threats.ball import Ball, per_image

REACH = 2.5  # of the dynamic adversary's steps together, in radii


class Slopes(NamedTuple):
    gap: Tensor  #: in logits; below zero the model is fooled, or gives the target
    score: Tensor  #: with a target, as if the model gave it
    of_gap: Tensor
    of_score: Tensor


#: From the images, their slopes and the step's number to the next images. Unlike a `Rule`, it
#: weighs two gradients against each other.
Move = Callable[[Tensor, Slopes, int], Tensor]


def static_attack(model: Model, batch: Batch, ball: Ball, seed: int, stop: bool = False) -> Result:
    """BIM, which knows nothing of the flag. Where it has no gradient, the result says so."""
    return even_if_blind(bim)(
        model,
        batch.images,
        batch.labels,
        eps=ball.eps,
        norm=ball.norm,
        early_stop=stop,
        seed=seed,
    )


def slopes(flag: Flag, images: Tensor, batch: Batch, of_score: bool = True) -> Slopes:
    """At `images`, which were made from those of `batch`."""
    parts = []
    for span in batch.spans(pass_size(images)):
        some = batch[span]
        with torch.enable_grad():
            leaf = images[span].detach().requires_grad_()
            if of_score:
                logits, score = flag.read(leaf, some.targets)
            else:
                logits = flag.see(leaf).logits
                score = logits.new_zeros(len(leaf))
            sign, own = (1, some.labels) if some.targets is None else (-1, some.targets)
            others = logits.scatter(1, own[:, None], -torch.inf) - logits.gather(1, own[:, None])
            # The direction of cross-entropy's gradient, which does not vanish on a sure answer.
            soft_gap = -sign * others.logsumexp(1)
            gradients = gradient_of(soft_gap, leaf, again=of_score), gradient_of(score, leaf)
        parts.append((-sign * others.detach().amax(1), score.detach(), *gradients))
    return Slopes(*(torch.cat(each) for each in zip(*parts, strict=True)))


def dynamic_step(ball: Ball, here: Slopes, sigma: Tensor) -> Tensor:
    """Metzen et al. (2017) mix the signs of the two gradients, not the two losses."""
    return ball.steepest(here.of_gap).lerp(ball.steepest(here.of_score), per_image(sigma))


def dynamic_move(ball: Ball, originals: Tensor, sigma: Tensor, steps: int) -> Move:
    """One of the dynamic adversary's `steps`."""
    size = REACH * ball.radius(originals) / steps

    def move(current: Tensor, here: Slopes, step: int) -> Tensor:
        return ball.project(current - size * dynamic_step(ball, here, sigma), originals)

    return move


class Momentum(AnnealedSteepest):
    """Steepest along the recent gradients' mean, which does not zigzag across a narrow valley."""

    def begin(self, start: Tensor) -> None:
        self.mean = torch.zeros_like(start)

    def move(
        self, current: Tensor, gradient: Tensor, loss: Tensor, images: Tensor, step: int
    ) -> Tensor:
        mean = self.mean.lerp_(gradient, 1 - Adam.MOMENTUM)
        return super().move(current, mean, loss, images, step)


@dataclass(frozen=True)
class Unflagged(Goal):
    """Fool Carlini and Wagner's combined classifier, whose further class is the raised flag."""

    flag: Flag

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        logits = combined_logits(outcome.logits[0], self.flag.score(outcome.images))
        unwanted = functional.one_hot(outcome.labels, logits.shape[1]).bool()
        unwanted[:, -1] = True
        rival = logits.masked_fill(unwanted, -torch.inf).amax(1)
        loss = logits.masked_fill(~unwanted, -torch.inf).amax(1) - rival
        return loss, loss < 0


def combined_logits(logits: Tensor, score: Tensor) -> Tensor:
    """The paper's (score + 1) x top logit needs a positive top logit, so they are shifted."""
    top = logits.detach().std(1, keepdim=True).clamp_min(1e-6)
    return torch.cat([logits - logits.amax(1, True) + top, (score[:, None] + 1) * top], 1)
