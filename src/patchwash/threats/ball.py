"""A small change to every pixel, bounded in a norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor

from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.images import as_float, round_to_8_bits
from patchwash.threats.threat import Attacked, Threat

Norm = Literal["linf", "l2", "l0"]
_BISECTIONS = 12


def parse_norm(
    norm: str | float, allowed: tuple[Norm, ...] = ("linf", "l2"), what: str = "norm"
) -> Norm:
    """Takes "linf", "Linf", "inf" or math.inf alike, and "l2" or 2."""
    text = f"{norm:g}" if isinstance(norm, int | float) else str(norm)
    name = "l" + text.lower().removeprefix("l").strip("_- ").replace("infinity", "inf")
    check_choice(what, name if name in allowed else text, allowed)
    return cast(Norm, name)


def check_eps(eps: float, norm: Norm) -> float:
    """Refuse a budget that can only be a slip, such as 8 for 8/255."""
    if norm == "l0" and not (eps >= 1 and float(eps).is_integer()):
        raise PatchwashError(f"an L0 budget is a whole number of pixels, not {eps:g}")
    if not 0 < eps < math.inf:
        raise PatchwashError(f"eps must be above 0 and finite, not {eps:g}")
    if norm == "linf" and eps > 1:
        raise PatchwashError(f"images lie in [0, 1]: write eps as {eps:g}/255, not {eps:g}")
    return eps


def usual_eps(norm: Norm, shape: Sequence[int]) -> float:
    """The budget that papers use on C x H x W images like MNIST's, CIFAR's or ImageNet's."""
    kind = 2 if min(shape[1:]) >= 64 else int(shape[0] > 1)
    return {"linf": (0.1, 8 / 255, 4 / 255), "l2": (1.5, 0.5, 3.0), "l0": (10, 10, 50)}[norm][kind]


def chosen_eps(eps: float | None, norm: Norm, shape: Sequence[int]) -> float:
    """The user's budget, checked, or else the usual one."""
    return usual_eps(norm, shape) if eps is None else check_eps(eps, norm)


def size_of(change: Tensor, norm: Norm) -> Tensor:
    """Each image's norm. L0 counts pixels, however many of their channels changed."""
    if norm == "l0":
        return (change != 0).any(1).sum((1, 2)).to(change.dtype)
    if norm == "linf":
        return change.abs().amax((1, 2, 3))
    return change.square().sum((1, 2, 3)).sqrt()  # vector_norm's running sum drifts on large images


def as_stored(images: Tensor, dtype: torch.dtype, eight_bit: bool) -> Tensor:
    """The values that a result of this type would hold, in at least single precision."""
    return as_float((round_to_8_bits(images) if eight_bit else images).to(dtype))


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def unit(vectors: Tensor) -> Tensor:
    """Rows scaled to an L2 norm of 1, however tiny they were. Zero rows stay zero."""
    vectors = vectors / per_image(size_of(vectors, "linf").clamp_min(1e-37))
    return vectors.div_(per_image(size_of(vectors, "l2").clamp_min(1)))


@dataclass(frozen=True)
class Ball(Threat):
    """Parameters are the attacked images themselves, within `eps` of the originals."""

    eps: float
    norm: Norm = "linf"
    eight_bit: bool = False

    draw_size = 0

    def __post_init__(self) -> None:
        check_at_least(0, eps=self.eps)

    def radius(self, images: Tensor) -> float:
        """`eps`, but no more than the widest change that [0, 1] leaves room for."""
        return min(self.eps, 1 if self.norm == "linf" else math.sqrt(images[0].numel()))

    def init(self, images: Tensor, generator: torch.Generator) -> Tensor:
        if self.norm == "linf":
            noise = torch.rand(images.shape, generator=generator).mul_(2).sub_(1)
        else:
            noise = unit(torch.randn(images.shape, generator=generator))
        return self.project(images.add(noise.to(images), alpha=self.radius(images)), images)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign() if self.norm == "linf" else unit(gradient)

    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        # The box comes first, or what it cuts off would have used up part of an L2 budget.
        change, radius = parameters.clamp(0, 1).sub_(images), self.radius(images)
        if self.norm == "linf":
            change.clamp_(-radius, radius)
        else:
            change *= per_image((radius / size_of(change, "l2").clamp_min(1e-30)).clamp_max(1))
        return change.add_(images).clamp_(0, 1)

    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        return Attacked(parameters, images.new_ones(()).expand_as(images[:, :1]))

    def finish(self, parameters: Tensor, images: Tensor) -> Tensor:
        """Rounded to the images' type, or to 8 bits, without leaving the budget by any amount."""
        originals = as_float(images)
        stored = partial(as_stored, dtype=images.dtype, eight_bit=self.eight_bit)
        if self.norm == "linf":
            # One level of 255 may measure a rounding error more than 1 / 255.
            limit = self.eps + 1e-6 * self.eight_bit
            changed = stored(parameters)
            over = (changed - originals).abs() > limit
            if self.eight_bit:
                back = stored(changed - (changed - originals).sign() / 255)
            else:
                back = as_float(changed.to(images.dtype).nextafter(images))
            changed = back.where(over, changed)
            return changed.where((changed - originals).abs() <= limit, originals)

        change = parameters - originals
        if not self.eight_bit:
            changed = stored(originals.add(change, alpha=1 - 1e-5))
            if (size_of(changed - originals, "l2") <= self.eps).all():
                return changed
        # Rounding may wipe a faint change out or push it over: take the largest scale that fits.
        low, changed = originals.new_zeros(len(images)), originals
        high = (1 / 255 / size_of(change, "linf").clamp_min(1e-12)).clamp(1, 1e3) + 1
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            tried = stored((originals + per_image(middle) * change).clamp(0, 1))
            fits = size_of(tried - originals, "l2") <= self.eps
            low, high = middle.where(fits, low), high.where(fits, middle)
            changed = tried.where(per_image(fits), changed)
        return changed
