"""How a descent turns a gradient into its next iterate."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from patchwash.threats.ball import per_image
from patchwash.threats.threat import Threat


class Rule(ABC):
    """Every tensor that a rule holds has one row for each row that is still being searched."""

    def __init__(self, threat: Threat, start: Tensor, steps: int, step_size: float) -> None:
        self.threat, self.steps, self.step_size = threat, steps, step_size
        self.begin(start)

    def begin(self, start: Tensor) -> None:  # noqa: B027
        """Set up the state."""

    @abstractmethod
    def move(
        self, current: Tensor, gradient: Tensor, loss: Tensor, images: Tensor, step: int
    ) -> Tensor:
        """The next iterate, inside the threat's budget. `loss` and `gradient` are `current`'s."""

    def tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def keep(self, rows: Tensor) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor):
                setattr(self, name, value[rows])

    def annealed(self, step: int) -> float:
        return self.step_size * (1 + math.cos(math.pi * step / self.steps)) / 2


class Adam(Rule):
    """Adam on a cosine schedule."""

    MOMENTUM, SPREAD_MOMENTUM = 0.8, 0.99

    def begin(self, start: Tensor) -> None:
        self.mean, self.spread = torch.zeros_like(start), torch.zeros_like(start)

    def move(
        self, current: Tensor, gradient: Tensor, loss: Tensor, images: Tensor, step: int
    ) -> Tensor:
        # Scaling each row to unit size keeps tiny gradients from underflowing when squared.
        size = gradient.abs().mean(tuple(range(1, gradient.ndim)), True)
        gradient = gradient / size.clamp_min(1e-37)
        self.mean.lerp_(gradient, 1 - self.MOMENTUM)
        self.spread.lerp_(gradient.square(), 1 - self.SPREAD_MOMENTUM)
        bias = math.sqrt(1 - self.SPREAD_MOMENTUM ** (step + 1)) / (1 - self.MOMENTUM ** (step + 1))
        spread = self.spread.sqrt().add_(1e-8)
        moved = current.addcdiv(self.mean, spread, value=-self.annealed(step) * bias)
        return self.threat.project(moved, images)


class Steepest(Rule):
    """Equal steps in the direction that is steepest in the threat's norm."""

    def rate(self, step: int) -> float:
        return self.step_size

    def move(
        self, current: Tensor, gradient: Tensor, loss: Tensor, images: Tensor, step: int
    ) -> Tensor:
        moved = current.sub(self.threat.steepest(gradient), alpha=self.rate(step))
        return self.threat.project(moved, images)


class AnnealedSteepest(Steepest):
    def rate(self, step: int) -> float:
        return self.annealed(step)


class Auto(Rule):
    """APGD's rule: momentum, and at checkpoints a halved step from the best point if it stalls."""

    NEW_SHARE, IMPROVING_SHARE = 0.75, 0.75
    FIRST_GAP, GAP_DECREASE, LEAST_GAP = 0.22, 0.03, 0.06

    def begin(self, start: Tensor) -> None:
        self.previous, self.best, self.best_gradient = start, start, torch.zeros_like(start)
        self.sizes = start.new_full((len(start),), self.step_size)
        self.last_loss = self.best_loss = self.checked_loss = torch.full_like(self.sizes, math.inf)
        self.improvements = torch.zeros_like(self.sizes)
        self.just_halved = torch.ones_like(self.sizes, dtype=torch.bool)
        self.gap = self.checkpoint = self._share_of_steps(self.FIRST_GAP)

    def move(
        self, current: Tensor, gradient: Tensor, loss: Tensor, images: Tensor, step: int
    ) -> Tensor:
        better = loss < self.best_loss
        self.best = current.where(per_image(better), self.best)
        self.best_gradient = gradient.where(per_image(better), self.best_gradient)
        self.best_loss = loss.where(better, self.best_loss)
        self.improvements += (loss < self.last_loss) & (step > 0)
        self.last_loss = loss
        if step == self.checkpoint:
            stalled = per_image(self._halve_where_stalled())
            current = self.best.where(stalled, current)
            gradient = self.best_gradient.where(stalled, gradient)

        moved = current.addcmul(self.threat.steepest(gradient), per_image(self.sizes), value=-1)
        moved = self.threat.project(moved, images)
        if step:
            coasting = (current - self.previous).add_(current)
            moved = self.threat.project(coasting.lerp_(moved, self.NEW_SHARE), images)
        self.previous = current
        return moved

    def _halve_where_stalled(self) -> Tensor:
        oscillates = self.improvements <= self.IMPROVING_SHARE * self.gap
        stalled = oscillates | (~self.just_halved & (self.best_loss >= self.checked_loss))
        self.sizes = (self.sizes / 2).where(stalled, self.sizes)
        self.just_halved, self.checked_loss = stalled, self.best_loss
        self.improvements.zero_()
        shorter = self.gap - self._share_of_steps(self.GAP_DECREASE)
        self.gap = max(shorter, self._share_of_steps(self.LEAST_GAP))
        self.checkpoint += self.gap
        return stalled

    def _share_of_steps(self, share: float) -> int:
        return max(int(share * self.steps), 1)
