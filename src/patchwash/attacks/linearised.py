"""What a margin's gradient says about the way to the boundary, inside [0, 1]."""

import torch
from torch import Tensor

from patchwash.threats.ball import Norm, per_image, size_of

TINY = 1e-30
_NEWTON_STEPS = 3
_STRIDES = (1e-6, 1e6)  # a smaller step would be lost when it is added to a pixel


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2, 3))


def downhill(images: Tensor, gradient: Tensor) -> Tensor:
    """The change that takes each value to the end of [0, 1] at which the margin is lower."""
    sign = gradient.sign()
    return (0.5 - images).mul_(sign.abs()).sub_(sign, alpha=0.5)


def movable(images: Tensor, gradient: Tensor) -> Tensor:
    """The gradient without the values that are at that end already."""
    return downhill(images, gradient).sign_().abs_().mul_(gradient)


def pixel_gains(images: Tensor, gradient: Tensor) -> Tensor:
    """By how much each pixel alone can lower the margin, N x 1 x H x W."""
    return -(downhill(images, gradient) * gradient).sum(1, keepdim=True)


def slope(images: Tensor, gradient: Tensor, norm: Norm) -> Tensor:
    """By how much a change of unit norm can lower the margin."""
    if norm == "l0":
        return pixel_gains(images, gradient).amax((1, 2, 3)).clamp_min(TINY)
    free = movable(images, gradient)
    return (size_of(free, "l2") if norm == "l2" else free.abs().sum((1, 2, 3))).clamp_min(TINY)


def shortest_step(images: Tensor, gradient: Tensor, gap: Tensor, norm: Norm) -> Tensor:
    """The least change that closes `gap`, or comes closest to it."""
    steepest = size_of(gradient, "linf").clamp_min(TINY)
    weight, gap = gradient.abs() / per_image(steepest), gap / steepest
    pace = weight if norm == "l2" else weight.sign()
    room, yields = downhill(images, gradient).abs_(), weight * pace
    stride, moved = torch.zeros_like(gap), torch.zeros_like(images)
    for _ in range(_NEWTON_STEPS):  # as values reach their ends, the others must go further
        rate = dot(yields, (room - moved).sign_()).clamp_min(TINY)
        stride = (stride + (gap - dot(weight, moved)) / rate).clamp(*_STRIDES)
        moved = torch.minimum(pace * per_image(stride), room)
    return moved.mul_(gradient.sign()).neg_()


def top_pixels(scores: Tensor, counts: Tensor) -> Tensor:
    """A mask of each image's `counts` best pixels."""
    flat = scores.flatten(1)
    places = flat.topk(min(int(counts.max()), flat.shape[1])).indices
    taken = torch.arange(places.shape[1], device=scores.device) < counts[:, None]
    return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, places, taken).view_as(scores)


class Trust:
    """Per image, a factor for step sizes that falls while successive gradients disagree.

    A robust model wants steps as wide as the whole change, a sharply curved one a tenth of that.
    """

    AGREEMENT, LEAST = 0.4, 0.05

    def __init__(self, images: Tensor) -> None:
        self.level = images.new_ones(len(images))
        self.previous: Tensor | None = None

    def after(self, unit_gradient: Tensor) -> Tensor:
        if self.previous is not None:
            surplus = dot(unit_gradient, self.previous) - self.AGREEMENT
            self.level = (self.level * surplus.exp()).clamp(self.LEAST, 1)
        self.previous = unit_gradient
        return self.level
