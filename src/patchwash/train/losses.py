"""Losses that harden a classifier. Each is `loss(model, images, labels, progress=1.0)`.

`progress` runs from 0 to 1 over a training run, and at 1 a loss has its full strength.
Random choices come from torch's global generator, as dropout's do.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.certify.double_masking import MEAN_COLOR, PatchCleanser
from patchwash.certify.masks import color_for, mask_grid
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import check_images
from patchwash.models.frozen import frozen
from patchwash.threats.ball import Ball, parse_norm
from patchwash.threats.patches import Patches, make_outline
from patchwash.threats.threat import Threat
from patchwash.train.quick_pass import quick_logits

_WARM_UP = 0.1  # of the run, while the budget grows
_FIRST_STEP = 1.25  # of the budget


def cross_entropy(
    model: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
) -> Tensor:
    """Plain training, on the images as they are."""
    return functional.cross_entropy(quick_logits(model, images), labels)


def check_pixel_budget(eps: float) -> None:
    if eps >= 0.5:
        raise PatchwashError(
            f"an eps of {eps:g} lets any image turn plain grey, so nothing can be "
            "learnt: pixels lie in [0, 1], so write 8/255, not 8"
        )


class _AttackedLoss(ABC):
    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
    ) -> Tensor:
        return cross_entropy(model, self.attack(model, images, labels, progress), labels)

    @abstractmethod
    def attack(
        self, model: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
    ) -> Tensor:
        """The images to learn from."""


@dataclass(frozen=True)
class PgdLoss(_AttackedLoss):
    """Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks" (2018)."""

    eps: float
    steps: int = 5
    norm: str | float = "linf"

    def __post_init__(self) -> None:
        check_at_least(0, eps=self.eps)
        check_at_least(1, steps=self.steps)
        if parse_norm(self.norm) == "linf":
            check_pixel_budget(self.eps)

    def attack(
        self, model: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
    ) -> Tensor:
        check_images(images)
        ball = Ball(self.eps * min(1, progress / _WARM_UP), parse_norm(self.norm))
        start = ball.init(images, torch.default_generator)
        sizes = _step_sizes(ball.radius(images), self.steps, progress)
        return _climb(model, start, labels, ball, sizes, lambda each: ball.project(each, images))


@dataclass(frozen=True)
class FgsmLoss(PgdLoss):
    """One step from a random start: Wong, Rice and Kolter, "Fast is Better than Free" (2020)."""

    steps: int = field(default=1, init=False)


@dataclass(frozen=True)
class PatchLoss(_AttackedLoss):
    """A square patch for each image, at a random place: Rao, Stutz and Schiele (2020)."""

    patch_size: int
    steps: int = 5

    def __post_init__(self) -> None:
        check_at_least(1, patch_size=self.patch_size, steps=self.steps)

    def attack(
        self, model: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
    ) -> Tensor:
        check_images(images)
        patch, generator = Patches(make_outline("square", self.patch_size)), torch.default_generator
        places = patch.draw(len(images), generator, images.device)
        start, mask, _ = patch.apply(patch.init(images, generator), images, labels, places)
        # The patch stays where it is, so its pixels can change in the image without a new paste.
        low, high = images * (1 - mask), images.maximum(mask)
        sizes = _step_sizes(0.5, self.steps, progress)
        return _climb(model, start, labels, patch, sizes, lambda each: each.clamp_(low, high))


@dataclass(frozen=True)
class MaskedLoss:
    """Two of PatchCleanser's masks on each image, since its certificate needs every pair."""

    patch_size: int
    masks_per_side: int = 6
    mask_color: float | Sequence[float] = MEAN_COLOR

    def __post_init__(self) -> None:
        self._defense(nn.Identity())

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
    ) -> Tensor:
        check_images(images)
        grid = mask_grid(images.shape[2], images.shape[3], self.patch_size, self.masks_per_side)
        first, second = grid.to(images.device)[torch.randint(len(grid), (2, len(images), 1))]
        color = color_for(images, self._defense(model).mask_color)
        return cross_entropy(model, torch.where(first | second, color, images), labels)

    def _defense(self, model: nn.Module) -> PatchCleanser:
        """It checks and reads the settings."""
        return PatchCleanser(
            model, self.patch_size, mask_color=self.mask_color, masks_per_side=self.masks_per_side
        )


def _step_sizes(radius: float, steps: int, progress: float) -> list[float]:
    """Shrinking steps. Early in a run a model is so easily fooled that fewer of them will do."""
    count = max(min(steps, 2), math.ceil(steps * min(progress, 1) ** 2))
    return [_FIRST_STEP * radius * (1 - step / count) for step in range(count)]


def _climb(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    sizes: list[float],
    project: Callable[[Tensor], Tensor],
) -> Tensor:
    """Not `attacks.Descent`, which adds a pass to judge, and waits for a GPU at every step."""
    with frozen(model), torch.inference_mode(False), torch.enable_grad():
        images, labels = images.clone(), labels.clone()  # they may come from inference mode
        for size in sizes:
            images = images.detach().requires_grad_()
            logits = quick_logits(model, images.clone())  # the model may work in place
            if not logits.requires_grad:
                raise PatchwashError("the model has no gradient by its input, so nothing to climb")
            loss = functional.cross_entropy(logits, labels, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, images)
            images = project(images.detach().add(threat.steepest(gradient), alpha=size))
    return images.detach()
