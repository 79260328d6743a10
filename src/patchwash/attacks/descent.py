"""The descent loop that every gradient attack with a fixed budget shares."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.checkpoint import resumable_steps
from patchwash.attacks.goals import Goal
from patchwash.attacks.rules import Adam, Rule
from patchwash.attacks.victim import Through, Victim
from patchwash.images import as_float
from patchwash.threats.threat import Threat

_SMOOTHING = 0.1  # the share of the steps over which a noisy loss is averaged


class Found(NamedTuple):
    parameters: Tensor  #: the best iterate, finished
    queries: Tensor  #: per row
    blind: Tensor  #: per row: most steps had no usable gradient
    loss: Tensor  #: per row
    success: Tensor  #: per row: the real pipeline confirmed it. Never, in expectation


class _Assessed(NamedTuple):
    loss: Tensor
    met: Tensor
    gradient: Tensor
    usable: Tensor  #: the model gave a gradient


@dataclass(frozen=True)
class Descent:
    """Searches a threat for a goal."""

    victim: Victim
    threat: Threat
    goal: Goal
    steps: int
    step_size: float
    through: Through = "bpda"
    on_step: Callable[[int], None] | None = None
    rule: type[Rule] = Adam

    def per_image(
        self, batch: Batch, start: Tensor, draws: Tensor, early_stop: bool = True
    ) -> Found:
        """One row per image, in the fixed scenes `draws`. Images drop out once they are solved."""
        rule = self.rule(self.threat, start, self.steps, self.step_size)
        best, best_loss = start.clone(), start.new_full((len(start),), math.inf)
        rows, current, part = batch.rows(), start, batch
        queries, blind_steps, refusals, next_check = (torch.zeros_like(rows) for _ in range(4))
        success, judged = (torch.zeros_like(rows, dtype=torch.bool) for _ in range(2))

        def judge(asked: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
            queries[asked] += 1
            finished = self.threat.finish(parameters, batch.images[asked])
            return self._judge(finished, batch[asked], draws[asked])

        for step in range(self.steps):
            loss, met, gradient, usable = self._assess(current, part, draws[rows])
            queries[rows] += self.victim.samples
            blind_steps[rows] += ~(usable | met)
            better = loss < best_loss[rows]
            best[rows[better]], best_loss[rows[better]] = current[better], loss[better]

            hopeful = met & (next_check[rows] <= step) & early_stop
            if hopeful.any():
                asked = rows[hopeful]
                success[asked] = judged[asked] = won = judge(asked, current[hopeful])[1]
                best[asked[won]] = current[hopeful][won]
                # Where the real pipeline keeps disagreeing, it is asked ever less often.
                next_check[asked] = step + 2 ** refusals[asked]
                refusals[asked] += 1
                left = ~success[rows]
                rows, current, part = rows[left], current[left], part[left]
                gradient, loss = gradient[left], loss[left]
                rule.keep(left)
            if not len(rows):
                break
            current = rule.move(current, gradient, loss, as_float(part.images), step)
            if self.on_step:
                self.on_step(step + 1)

        if len(rows):  # the last iterate needs no gradient, so the real pipeline assesses it
            loss, won = judge(rows, current)
            better = ~(loss >= best_loss[rows]) | (won & early_stop)
            last = rows[better]
            best[last], best_loss[last] = current[better], loss[better].to(best_loss.dtype)
            success[last], judged[last] = won[better], True
        # A random pipeline's yes was picked among many answers, so it is asked afresh.
        stale = batch.rows()[~judged | self.victim.is_random]
        if len(stale):
            success[stale] = judge(stale, best[stale])[1]
        blind = (2 * blind_steps > self.steps) | best_loss.isnan()
        return Found(self.threat.finish(best, batch.images), queries, blind, best_loss, success)

    def in_expectation(
        self,
        start: Tensor,
        sample: Callable[[], Batch],
        generator: torch.Generator,
        *learned: Tensor,
    ) -> Found:
        """A new scene at every step. Row r meets images r, r + rows, ... of each sampled batch.

        `learned` is what `sample` remembers from step to step, for a checkpoint to keep.
        """
        rule = self.rule(self.threat, start, self.steps, self.step_size)
        current, best = start, start.clone()
        best_loss = start.new_full((len(start),), math.inf)
        memory = max(1, round(_SMOOTHING * self.steps))
        recent = best_loss[:, None].repeat(1, memory)
        queries, blind_steps = (torch.zeros_like(best_loss, dtype=torch.long) for _ in range(2))

        def state() -> list[Tensor]:
            own = current, best, best_loss, recent, queries, blind_steps
            return [*own, *rule.tensors(), *learned]

        batch = sample()
        for step in resumable_steps(self.steps, generator, state):
            batch = sample() if step else batch
            draws = self.threat.draw(len(batch), generator, batch.images.device)
            recent[:, step % memory], met, gradient, usable = self._assess(current, batch, draws)
            queries += len(batch) // len(start) * self.victim.samples
            blind_steps += ~(usable | met)
            better = recent.mean(1) < best_loss
            best[better], best_loss[better] = current[better], recent.mean(1)[better]
            images = as_float(batch.images[: len(start)])
            current = rule.move(current, gradient, recent[:, step % memory], images, step)
            if self.on_step:
                self.on_step(step + 1)

        # Under a noisy loss, an earlier iterate must win by more than luck would explain.
        luck = 3 * recent.std(1) / math.sqrt(memory) if memory > 2 else math.inf
        better = recent.mean(1) <= best_loss + luck
        best[better] = current[better]
        finished = self.threat.finish(best, batch.images[: len(start)])
        blind = 2 * blind_steps > self.steps
        return Found(finished, queries, blind, best_loss, torch.zeros_like(blind))

    def _judge(self, finished: Tensor, batch: Batch, draws: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the real pipeline's verdict."""
        results = []
        for part in batch.spans(self.victim.pass_size(batch.images)):
            some, images = batch[part], as_float(batch.images[part])
            attacked = self.threat.apply(finished[part], images, some.labels, draws[part])
            outcome = self.victim.outcome(attacked, some)
            loss = self.goal.assess(outcome)[0]
            loss = loss + self.threat.penalty(finished[part], images, draws[part])
            results.append((loss, self.goal.achieved(outcome)))
        losses, verdicts = zip(*results, strict=True)
        return torch.cat(losses), torch.cat(verdicts)

    def _assess(self, parameters: Tensor, batch: Batch, draws: Tensor) -> _Assessed:
        """Per row: the mean loss over its images, and whether the goal is met on all of them."""
        shared, owners = len(batch) > len(parameters), batch.rows() % len(parameters)
        gradient = torch.zeros_like(parameters)
        losses, successes = [], []
        usable = torch.zeros_like(owners, dtype=torch.bool)
        for part in batch.spans(self.victim.pass_size(batch.images)):
            some, images = batch[part], as_float(batch.images[part])
            with torch.enable_grad():
                leaf = parameters[owners[part] if shared else part].detach().requires_grad_()
                attacked = self.threat.apply(leaf, images, some.labels, draws[part])
                seen = attacked.images.view_as(attacked.images)
                outcome = self.victim.outcome(attacked, some, seen, self.through)
                loss, met = self.goal.assess(outcome)
                loss = loss + self.threat.penalty(leaf, images, draws[part])
                if outcome.differentiable:
                    each, own = torch.autograd.grad(
                        loss.sum(), (leaf, seen), materialize_grads=True
                    )
                    # Other terms of the loss must not cover for a model without a gradient.
                    size = (own * attacked.mask).abs_().amax((1, 2, 3))
                    usable[part] = (size > 0) & each.flatten(1).sum(1).isfinite()
                    gradient.index_add_(0, owners[part], each.nan_to_num(0, 0, 0))
            losses.append(loss.detach().to(parameters.dtype))
            successes.append(met)
        per_row = (-1, len(parameters))
        return _Assessed(
            torch.cat(losses).view(per_row).mean(0),
            torch.cat(successes).view(per_row).all(0),
            gradient,
            usable.view(per_row).any(0),
        )
