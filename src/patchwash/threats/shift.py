"""One small change, added to every image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from patchwash.images import as_float
from patchwash.threats.ball import Ball, as_stored, per_image, size_of
from patchwash.threats.threat import Attacked


@dataclass(frozen=True)
class Shift(Ball):
    """Parameters are the change itself, within `eps` of zero."""

    def init(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return torch.zeros_like(images)

    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        sizes = super().project(parameters.abs(), torch.zeros_like(parameters))
        return sizes.copysign(parameters)

    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        return super().apply((images + parameters).clamp(0, 1), images, truth, draws)

    def finish(self, parameters: Tensor, images: Tensor) -> Tensor:
        """In whole levels of 255 if the images are to be, and never over the budget."""
        sizes = super().finish(parameters.abs(), torch.zeros_like(parameters))
        return sizes.copysign(parameters)

    def added(self, change: Tensor, images: Tensor) -> Tensor:
        """The images with a finished change, as they would be stored."""
        originals = as_float(images)
        exact = (originals + change).clamp_(0, 1)
        stored = as_stored(exact, images.dtype, self.eight_bit)
        over = size_of(stored - originals, self.norm) > self.eps
        if over.any():
            stored = super().finish(exact, images).where(per_image(over), stored)
        return stored.to(images.dtype)
