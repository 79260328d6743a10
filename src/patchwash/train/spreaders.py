"""Patches that train alongside a locator to make it mask their surroundings."""

import random

import torch
from torch import Tensor

from patchwash.train.photos import to_tensor
from patchwash.train.scenes import Scenes

_STEP = 0.04
_LIFETIME = 200  # mean steps before a patch starts afresh


class Spreaders:
    """They climb the locator's own loss, so one backward pass serves both sides."""

    def __init__(self, scenes: Scenes) -> None:
        self.scenes = scenes
        self.patches: dict[int, Tensor] = {}

    def paste(self, images: Tensor, rng: random.Random) -> tuple[Tensor, Tensor]:
        """The images with one patch each, and where those lie."""
        rows, inside = list(images), torch.zeros_like(images[:, :1])
        for row in range(len(images)):
            if row not in self.patches or rng.random() < 1 / _LIFETIME:
                side = rng.randint(18, 52)
                start = self.scenes.patch(rng)[0].resize((side, side))
                self.patches[row] = to_tensor([start])[0].requires_grad_()
            side = self.patches[row].shape[1]
            # On the network's own grid, so that a patch can aim as sharply as a fixed one.
            top, left = (rng.randrange(0, images.shape[2] - side, 16) for _ in range(2))
            rows[row] = rows[row].clone()  # else each paste copies the whole batch's gradient
            rows[row][:, top : top + side, left : left + side] = self.patches[row]
            inside[row, :, top : top + side, left : left + side] = 1
        return torch.stack(rows).contiguous(memory_format=torch.channels_last), inside

    @torch.no_grad()
    def climb(self) -> None:
        for patch in self.patches.values():
            if patch.grad is not None:
                patch.add_(patch.grad.sign(), alpha=_STEP).clamp_(0, 1)
                patch.grad = None
