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
_SMOOTHING = 0.1  # the share of the steps over which a noisy loss is averaged


class Found(NamedTuple):
    parameters: Tensor  #: the best iterate, finished
    queries: Tensor  #: per row
    blind: Tensor  #: per row: most steps had no usable gradient


class _Adam:
    """Adam for rows that drop out at different times."""

    def __init__(self, like: Tensor) -> None:
        self.mean, self.spread = torch.zeros_like(like), torch.zeros_like(like)

    def direction(self, rows: Tensor, gradient: Tensor, step: int) -> Tensor:
        gradient = gradient.nan_to_num(0, 0, 0)
        # Scaling each row to unit size keeps tiny gradients from underflowing when squared.
        size = gradient.abs().mean(tuple(range(1, gradient.ndim)), True)
        gradient = gradient / size.clamp_min(1e-37)
        self.mean[rows] = mean = self.mean[rows].lerp(gradient, 1 - _MOMENTUM)
        self.spread[rows] = spread = self.spread[rows].lerp(gradient.square(), 1 - _SPREAD_MOMENTUM)
        bias = math.sqrt(1 - _SPREAD_MOMENTUM ** (step + 1)) / (1 - _MOMENTUM ** (step + 1))
        return bias * mean / (spread.sqrt() + 1e-8)


class _Best:
    """Each row's best iterate, by its mean loss over the `memory` steps that led to it."""

    def __init__(self, start: Tensor, memory: int) -> None:
        self.parameters = start.clone()
        self.loss = start.new_full((len(start),), math.inf)
        self.recent = start.new_full((len(start), max(1, memory)), math.inf)

    def offer(self, rows: Tensor, current: Tensor, loss: Tensor, step: int) -> None:
        self.recent[rows, step % self.recent.shape[1]] = loss
        mean = self.recent[rows].mean(1)
        better = mean < self.loss[rows]
        self.parameters[rows[better]] = current[rows[better]]
        self.loss[rows[better]] = mean[better]

    def offer_last(self, current: Tensor) -> None:
        """Under a noisy loss, an earlier iterate must win by more than luck would explain."""
        memory = self.recent.shape[1]
        luck = 3 * self.recent.std(1) / math.sqrt(memory) if memory > 2 else math.inf
        better = self.recent.mean(1) <= self.loss + luck
        self.parameters[better] = current[better]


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
        current, adam = start.clone(), _Adam(start)
        best = _Best(start, 1 if confirm else round(_SMOOTHING * self.steps))
        rows = torch.arange(len(start), device=start.device)
        queries, blind_steps, refusals, next_check = (torch.zeros_like(rows) for _ in range(4))
        # Fixed scenes are assessed once more, since the last iterate may be the best.
        for step in range(self.steps + bool(confirm)):
            batch, draws = scenes(rows)
            moving = step < self.steps
            loss, met, gradient, usable = self._assess(current[rows], batch, draws, moving)
            queries[rows] += len(batch) // len(rows)
            blind_steps[rows] += ~(usable | met) & moving

            solved = met & (next_check[rows] <= step) & bool(confirm)
            if confirm and solved.any():
                asked = rows[solved]
                solved[solved.clone()] = confirm(self.threat.finish(current[asked]), asked)
                queries[asked] += 1
                # Where the real pipeline keeps disagreeing, it is asked ever less often.
                next_check[asked] = step + 2 ** refusals[asked]
                refusals[asked] += 1
            best.offer(rows, current, loss.masked_fill(solved, -math.inf), step)

            rate = self.step_size * (1 + math.cos(math.pi * step / max(1, self.steps))) / 2
            moved = current[rows] - rate * adam.direction(rows, gradient, step)
            current[rows] = self.threat.project(moved, as_float(batch.images[: len(rows)]))
            if self.on_step and moving:
                self.on_step(step + 1)
            rows = rows[~solved]
            if not len(rows):
                break
        if not confirm:
            best.offer_last(current)
        return Found(self.threat.finish(best.parameters), queries, 2 * blind_steps > self.steps)

    def _assess(
        self, parameters: Tensor, batch: Batch, draws: Tensor, differentiate: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Per row: mean loss, goal met everywhere, gradient, and whether the model gave one."""
        gradient = torch.zeros_like(parameters)
        losses, successes = [], []
        usable = torch.zeros_like(batch.labels, dtype=torch.bool)
        for part in batch.rows().split(pass_size(batch.images)):
            some, owners = batch[part], part % len(parameters)
            with torch.set_grad_enabled(differentiate):
                leaf, images = parameters[owners].requires_grad_(), as_float(some.images)
                attacked = self.threat.apply(leaf, images, some.labels, draws[part])
                seen = attacked.images.view_as(attacked.images)
                logits = self.victim.search_logits(seen, self.through)
                some.check_classes(logits.shape[2])
                loss, met = self.goal.assess(Outcome(*attacked, logits, some.labels, some.targets))
                loss = loss + self.threat.penalty(leaf, images, draws[part])
                if logits.requires_grad:
                    each, own = torch.autograd.grad(
                        loss.sum(), (leaf, seen), materialize_grads=True
                    )
                    # Other terms of the loss must not cover for a model without a gradient.
                    size = (own * attacked.mask).abs().amax((1, 2, 3))
                    usable[part] = (size > 0) & each.isfinite().flatten(1).all(1)
                    gradient.index_add_(0, owners, each)
            losses.append(loss.detach().to(parameters.dtype))
            successes.append(met)
        per_row = (-1, len(parameters))
        return (
            torch.cat(losses).view(per_row).mean(0),
            torch.cat(successes).view(per_row).all(0),
            gradient,
            usable.view(per_row).any(0),
        )
