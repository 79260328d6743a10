"""Patches that train alongside a locator to make it mask their surroundings."""

import random

import torch
from torch import Tensor

from patchwash.train.photos import to_tensor
from patchwash.train.scenes import Scenes

_STEP, _MOST = 0.04, 20
_LIFETIME = 200  # mean steps before a patch starts afresh


class Spreaders:
    """They climb the locator's own loss."""

    def __init__(self, scenes: Scenes) -> None:
        self.scenes = scenes
        self.patches: dict[int, Tensor] = {}

    def paste(self, images: Tensor, rng: random.Random) -> tuple[Tensor, Tensor]:
        """The first images with one patch each, and where those lie."""
        rows, inside = list(images[:_MOST]), torch.zeros_like(images[:, :1])
        for row in range(len(rows)):
            if row not in self.patches or rng.random() < 1 / _LIFETIME:
                side = rng.randint(18, 52)
                start = self.scenes.patch(rng)[0].resize((side, side))
                self.patches[row] = to_tensor([start])[0].to(images.device).requires_grad_()
            side = self.patches[row].shape[1]
            # On the network's own grid, so that a patch can aim as sharply as a fixed one.
            top, left = (rng.randrange(0, images.shape[2] - side, 16) for _ in range(2))
            rows[row] = rows[row].clone()  # else each paste copies the whole batch's gradient
            rows[row][:, top : top + side, left : left + side] = self.patches[row]
            inside[row, :, top : top + side, left : left + side] = 1
        return torch.cat([torch.stack(rows), images[_MOST:]]), inside

    def climb(self, loss: Tensor) -> None:
        patches = list(self.patches.values())
        slopes = torch.autograd.grad(loss, patches, retain_graph=True, materialize_grads=True)
        for row, patch, slope in zip(list(self.patches), patches, slopes, strict=True):
            self.patches[row] = (patch.detach() + _STEP * slope.sign()).clamp(0, 1).requires_grad_()
