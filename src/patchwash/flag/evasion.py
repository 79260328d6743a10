"""The adaptive attack: fool the model with as low a score as the budget allows.

Carlini and Wagner, "Adversarial Examples Are Not Easily Detected" (2017).
"""

import math
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.descent import Descent
from patchwash.attacks.fixed_budget import wrong_classes
from patchwash.attacks.job import Job, job_for
from patchwash.attacks.margins import rounding_noise
from patchwash.attacks.result import Result
from patchwash.attacks.rules import Adam, Auto, Rule
from patchwash.errors import PatchwashError, check_at_least
from patchwash.flag.adversary import (
    Momentum,
    Move,
    Slopes,
    Unflagged,
    dynamic_move,
    slopes,
    static_attack,
)
from patchwash.flag.base import Flag
from patchwash.models.frozen import frozen
from patchwash.threats.ball import Ball, check_eps, parse_norm, per_image, size_of, unit

_SIGMAS = 0.3, 0.45, 0.6
_TARGETS = 3
# In L2, Adam gets further inside the ball, and plain momentum on its surface.
_RULES: dict[str, list[type[Rule]]] = {"linf": [Adam], "l2": [Momentum, Adam]}
_JUDGING_DRAWS = 4
_FIRST_STEP, _POLISHING_STEP = 0.4, 0.15  # in radii
# The balance between model and flag, in log-odds: its drift at each step, its swing and its limit.
_DRIFT, _SWING, _LIMIT = 0.25, 0.5, 3


@dataclass(frozen=True)
class Evasion(Result):
    """`success` means misclassified and not flagged."""

    fooled: Tensor  #: misclassified, whatever the flag says
    score: Tensor  #: the flag's, on a fresh draw if it is random


def evade(
    flag: Flag,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    norm: str | float = "linf",
    steps: int = 100,
    seed: int = 0,
) -> Evasion:
    """For each image, the misclassified example of the lowest score that any of the attacks finds.

    `steps` is the length of the last search. Together they take four times as many, or six in L2.
    """
    if not isinstance(flag, Flag):
        raise PatchwashError(f"evade takes a flag, not {type(flag).__name__}")
    check_at_least(1, steps=steps)
    ball = Ball(eps and check_eps(eps, parse_norm(norm)), parse_norm(norm))
    flag.check_fits(images)
    with (
        job_for(flag.model, images, labels, None, seed=seed) as job,
        frozen(flag),
        flag.seeded(seed),
    ):
        search, short = _Search(flag, job, ball), math.ceil(steps / 2)
        search.static(seed)
        for sigma in _SIGMAS:
            search.dynamic(sigma, math.ceil(steps / 5))
        search.combined_classifier(short)
        rules = _RULES[ball.norm]
        for targets, rule in product(wrong_classes(job).T[:_TARGETS], rules):
            search.balanced(job.originals, targets, rule, short, _FIRST_STEP)
        for rule in rules:
            likeliest = search.logits.scatter(1, job.batch.labels[:, None], -torch.inf).argmax(1)
            search.balanced(search.best, likeliest, rule, steps, _POLISHING_STEP)
        return search.result()


class _Search:
    """Runs the attacks, and keeps each image's best example."""

    def __init__(self, flag: Flag, job: Job, ball: Ball) -> None:
        self.flag, self.job, self.ball = flag, job, ball
        self.best, self.logits = job.originals.clone(), flag.read(job.originals)[0]
        job.batch.check_classes(self.logits.shape[1])
        self.noise = rounding_noise(job.victim, job.batch.images, self.logits[None])
        self.lowest = torch.full_like(self.noise, torch.inf)
        self.queries, self.blind_steps = (torch.zeros_like(job.batch.labels) for _ in range(2))
        self.steps = 0
        self.offer(job.originals)

    def static(self, seed: int) -> None:
        found = static_attack(self.job.victim, self.job.batch, self.ball, seed)
        self.queries += found.queries
        self.offer(found.images)

    def dynamic(self, sigma: float, steps: int) -> None:
        originals = self.job.originals
        move = dynamic_move(self.ball, originals, originals.new_tensor(sigma), steps)
        self._descend(originals, self.job.batch, steps, move)

    def combined_classifier(self, steps: int) -> None:
        job, size = self.job, self.ball.radius(self.job.originals)
        descent = Descent(job.victim, self.ball, Unflagged(self.flag), steps, size, rule=Auto)
        draws = self.ball.draw(len(job.batch), job.generator, job.originals.device)
        found = descent.per_image(job.batch, job.originals, draws, early_stop=False)
        self.queries += found.queries
        self.offer(found.parameters)

    def balanced(
        self, start: Tensor, targets: Tensor, kind: type[Rule], steps: int, size: float
    ) -> None:
        """Lower the score that the target class would get, such as its density, at the boundary.

        Each image's balance tips towards the flag while the model is fooled, and back if not, so
        the scale of neither matters. A random flag meets fresh draws at every step (EOT).
        """
        originals, balance = self.job.originals, torch.zeros_like(self.noise)
        size *= self.ball.radius(originals)
        if kind is Adam and self.ball.norm == "l2":  # its step is per pixel
            size /= math.sqrt(originals[0].numel())
        rule = kind(self.ball, start, steps, size)

        def move(current: Tensor, here: Slopes, step: int) -> Tensor:
            side = (here.gap < -self.noise) * 2.0 - 1
            balance.add_(side, alpha=_DRIFT).clamp_(-_LIMIT, _LIMIT)
            share = per_image((balance + _SWING * side).sigmoid()).to(current)
            gradient = unit(here.of_gap).lerp(unit(here.of_score), share)
            return rule.move(current, gradient, here.score, originals, step)

        self._descend(start, replace(self.job.batch, targets=targets), steps, move)

    def _descend(self, current: Tensor, batch: Batch, steps: int, move: Move) -> None:
        best, lowest = current.clone(), torch.full_like(self.lowest, torch.inf)
        for step in range(steps):
            here = slopes(self.flag, current, batch)
            better = (here.gap < -self.noise) & (here.score < lowest)
            best, lowest = current.where(per_image(better), best), here.score.where(better, lowest)
            self.blind_steps += ~(here.of_gap.any((1, 2, 3)) & here.of_score.any((1, 2, 3)))
            current = move(current, here, step)
        self.steps += steps
        self.queries += steps
        self.offer(best)
        self.offer(current)

    def offer(self, images: Tensor) -> None:
        """Judge them as they would be stored. A lucky draw must not pass for a low score."""
        images = self.ball.finish(images.to(self.best.dtype), self.job.batch.images)
        draws = _JUDGING_DRAWS if self.flag.is_random else 1
        readings = [self.flag.read(images) for _ in range(draws)]
        logits, score = readings[0][0], torch.stack([each for _, each in readings]).mean(0)
        better = (logits.argmax(1) != self.job.batch.labels) & (score < self.lowest)
        self.best[better], self.logits[better] = images[better], logits[better]
        self.lowest = score.where(better, self.lowest)
        self.queries += draws

    def result(self) -> Evasion:
        images = self.best.to(self.job.batch.images.dtype)
        logits, score = self.flag.read(images)
        fooled = (logits.argmax(1) != self.job.batch.labels) & ~logits.isnan().any(1)
        success = fooled & (score <= 0)
        distance = size_of(self.best - self.job.originals, self.ball.norm)
        blind = (2 * self.blind_steps > self.steps) & ~success & (self.ball.eps > 0)
        return Evasion(images, success, distance, self.queries + 1, blind, fooled, score).checked()
