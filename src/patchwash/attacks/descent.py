"""The descent loop that every gradient attack shares."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, pass_size
from patchwash.attacks.goals import Goal, Outcome
from patchwash.attacks.victim import Through, Victim
from patchwash.images import as_float
from patchwash.threats.threat import Threat

_MOMENTUM, _SPREAD_MOMENTUM = 0.8, 0.99
_SMOOTHING = 0.05  # of a loss that is drawn anew at every step, as a share of the steps


class Found(NamedTuple):
    parameters: Tensor  #: the best iterate, finished
    queries: Tensor  #: per row
    blind: Tensor  #: per row: most steps had no usable gradient


@dataclass(frozen=True)
class Descent:
    """Searches a threat for a goal, with Adam on a cosine schedule."""

    victim: Victim
    threat: Threat
    goal: Goal
    steps: int
    step_size: float
    through: Through = "bpda"
    on_step: Callable[[int], None] | None = None

    def per_image(self, batch: Batch, start: Tensor, draws: Tensor) -> Found:
        """One row per image, in the fixed scenes `draws`. Images drop out once they are solved."""

        def confirm(parameters: Tensor, rows: Tensor) -> Tensor:
            part = batch[rows]
            images = as_float(part.images)
            attacked = self.threat.apply(parameters, images, part.labels, draws[rows])
            return self.victim.judge(attacked.images, part)[1]

        return self._run(start, lambda rows: (batch[rows], draws[rows]), confirm)

    def in_expectation(
        self, start: Tensor, sample: Callable[[], Batch], generator: torch.Generator
    ) -> Found:
        """A new scene at every step. Row r meets images r, r + rows, ... of each sampled batch."""

        def scenes(rows: Tensor) -> tuple[Batch, Tensor]:
            batch = sample()
            return batch, self.threat.draw(len(batch), generator, batch.images.device)

        return self._run(start, scenes, None)

    def _run(
        self,
        start: Tensor,
        scenes: Callable[[Tensor], tuple[Batch, Tensor]],
        confirm: Callable[[Tensor, Tensor], Tensor] | None,
    ) -> Found:
        current, best = start.clone(), start.clone()
        mean, spread = torch.zeros_like(start), torch.zeros_like(start)
        rows = torch.arange(len(start), device=start.device)
        queries, usable = torch.zeros_like(rows), torch.zeros_like(rows)
        best_loss, running = start.new_full(rows.shape, math.inf), start.new_zeros(rows.shape)
        memory = 1.0 if confirm else max(1.0, _SMOOTHING * self.steps)
        # Fixed scenes are assessed once more, since the last iterate may be the best.
        for step in range(self.steps + bool(confirm)):
            batch, draws = scenes(rows)
            loss, met, gradient = self._assess(current[rows], batch, draws, step < self.steps)
            queries[rows] += len(batch) // len(rows)
            running[rows] = running[rows].lerp(
                loss.nan_to_num(1e9), max(1 / memory, 1 / (step + 1))
            )
            better = running[rows] < best_loss[rows]
            if step < memory - 1:  # too few scenes yet to tell luck from merit
                better[:] = False
            solved = torch.zeros_like(met)
            if confirm and met.any():
                solved[met] = confirm(self.threat.finish(current[rows[met]]), rows[met])
                queries[rows[met]] += 1
            kept = rows[better | solved]
            best[kept], best_loss[kept] = current[kept], running[kept]

            healthy = gradient.isfinite().flatten(1).all(1) & gradient.flatten(1).any(1)
            usable[rows] += healthy | met
            gradient = gradient.nan_to_num(0, 0, 0)
            # Scaling by each row's own size keeps tiny gradients from underflowing when squared.
            size = gradient.abs().mean(tuple(range(1, gradient.ndim)), True)
            gradient = gradient / size.clamp_min(1e-37)
            mean[rows] = mean[rows].lerp(gradient, 1 - _MOMENTUM)
            spread[rows] = spread[rows].lerp(gradient.square(), 1 - _SPREAD_MOMENTUM)
            bias = math.sqrt(1 - _SPREAD_MOMENTUM ** (step + 1)) / (1 - _MOMENTUM ** (step + 1))
            rate = self.step_size * bias * (1 + math.cos(math.pi * step / max(1, self.steps))) / 2
            moved = current[rows] - rate * mean[rows] / (spread[rows].sqrt() + 1e-8)
            current[rows] = self.threat.project(moved, as_float(batch.images[: len(rows)]))
            if not confirm and better.any():  # the noisy loss lags, so its minimum takes the step
                best[rows[better]] = current[rows[better]]
            usable[rows[solved]] = self.steps
            rows = rows[~solved]
            if self.on_step:
                self.on_step(min(step + 1, self.steps))
            if not len(rows):
                break
        return Found(self.threat.finish(best), queries, 2 * usable < self.steps)

    def _assess(
        self, parameters: Tensor, batch: Batch, draws: Tensor, differentiate: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's mean loss, whether it met the goal everywhere, and its gradient."""
        gradient = torch.zeros_like(parameters)
        losses, successes = [], []
        for part in batch.rows().split(pass_size(batch.images)):
            some, owners = batch[part], part % len(parameters)
            with torch.set_grad_enabled(differentiate):
                leaf, images = parameters[owners].requires_grad_(), as_float(some.images)
                attacked = self.threat.apply(leaf, images, some.labels, draws[part])
                logits = self.victim.search_logits(attacked.images, self.through)
                some.check_classes(logits.shape[2])
                loss, met = self.goal.assess(Outcome(*attacked, logits, some.labels, some.targets))
                loss = loss + self.threat.penalty(leaf, images, draws[part])
                if logits.requires_grad:
                    (each,) = torch.autograd.grad(loss.sum(), leaf, materialize_grads=True)
                    gradient.index_add_(0, owners, each)
            losses.append(loss.detach().to(parameters.dtype))
            successes.append(met)
        per_row = (-1, len(parameters))
        return (
            torch.cat(losses).view(per_row).mean(0),
            torch.cat(successes).view(per_row).all(0),
            gradient,
        )
