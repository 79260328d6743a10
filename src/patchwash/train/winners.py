"""Loud patches that got past the locator or nearly so, and the scenes in which it learns them."""

import random

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.clean.learned import LearnedLocator
from patchwash.clean.locator_net import CELL
from patchwash.train.stickers import CANVAS, Backgrounds, Stickers

_SIDES = (115, 128, 128, 139, 160, 224)
_NUDGES, _LARGEST_NUDGE = 2, 0.06  # steps, and their sum's root mean square in [0, 1]


class Winners:
    """Past `capacity`, the oldest are forgotten."""

    def __init__(self, backgrounds: Backgrounds, capacity: int) -> None:
        self.backgrounds, self.total = backgrounds, 0
        colours = backgrounds.crops.new_empty(capacity, 3, CANVAS, CANVAS)
        self.kept = Stickers(colours, *torch.empty(2, capacity, device=colours.device))

    def __len__(self) -> int:
        return min(self.total, len(self.kept.sides))

    def add(self, new: Stickers) -> None:
        rows = self.total + torch.arange(len(new.sides), device=new.sides.device)
        new = new._replace(colours=(255 * new.colours).round().byte())
        for kept, each in zip(self.kept, new, strict=True):
            kept[rows % len(kept)] = each
        self.total += len(rows)

    def pick(self, count: int) -> Stickers:
        """Half of them from the latest eighth."""
        back = (len(self) * torch.rand(count, device=self.kept.sides.device) ** 3).long()
        colours, *poses = (each[(self.total - 1 - back) % len(each)] for each in self.kept)
        return Stickers(colours / 255, *poses)

    def scenes(
        self, count: int, locator: LearnedLocator, rng: random.Random
    ) -> tuple[Tensor, Tensor]:
        """Scenes and masks, as large together as `count` at 128 px.

        No camera is simulated: it would undo what hides a winner, and leave nothing to learn.
        """
        side = rng.choice(_SIDES)
        count = max(1, count * 128**2 // side**2)
        crops = self.backgrounds.take(count, side, rng)
        images, masks = self.pick(count).pasted_on(crops, rng.random() < 0.25)
        return _nudged(images, masks, locator), masks


def _nudged(images: Tensor, masks: Tensor, locator: LearnedLocator) -> Tensor:
    """Each patch moved a little further into hiding, so that its neighbours are learned too.

    A step that shows it more is taken back, or the locator would learn to look for such steps.
    """
    inside = functional.avg_pool2d(masks, CELL, ceil_mode=True)

    def seen(images: Tensor) -> Tensor:
        cells, cores = next(locator.evidence(images))
        return ((functional.softplus(cores + 2) + 0.3 * cells) * inside).sum((1, 2, 3), True)

    size = _LARGEST_NUDGE / _NUDGES * torch.rand_like(masks[:, :, :1, :1])
    for _ in range(_NUDGES):
        before = seen(images.requires_grad_())
        gradient = torch.autograd.grad(before.sum(), images)[0] * masks
        power = gradient.square().sum((1, 2, 3), True) / (3 * masks.sum((1, 2, 3), True))
        moved = (images.detach() - size * gradient / (power.sqrt() + 1e-30)).clamp(0, 1)
        better = seen(moved) < before
        images, size = moved.where(better, images.detach()), size.where(better, size / 5)
    return images
