"""Training against attackers who know the locator. For a round, they face a frozen copy of it."""

import random

import torch
from torch import Tensor

from patchwash.clean.learned import LearnedLocator
from patchwash.clean.locator_net import LocatorNet
from patchwash.models.hardware import device_of, has_fast_bfloat16
from patchwash.train.evaders import Evaders


class Rounds:
    def __init__(self, evaders: Evaders, length: int, threshold: float) -> None:
        self.evaders, self.length, self.threshold = evaders, length, threshold
        self.frozen: LearnedLocator | None = None

    def play(
        self, net: LocatorNet, step: int, count: int, rng: random.Random
    ) -> tuple[Tensor, Tensor] | None:
        """One step of the attack. Gives scenes with winners to learn from, once there are any."""
        frozen = self.frozen = self.frozen or self._freeze(net)
        self.evaders.step(frozen, rng)
        if (step + 1) % self.length == 0:
            self.evaders.end_round(self.length)
            self.frozen = None
        winners = self.evaders.winners
        return winners.scenes(count, frozen, rng) if len(winners) else None

    def _freeze(self, net: LocatorNet) -> LearnedLocator:
        device = device_of(net)
        frozen = LearnedLocator(net.snapshot(), self.threshold).to(device)
        frozen.net.to(torch.bfloat16 if has_fast_bfloat16(device) else torch.float32)
        return frozen
