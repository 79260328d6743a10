"""What every threat provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor


class Attacked(NamedTuple):
    images: Tensor
    mask: Tensor  #: N x 1 x H x W, above 0 where the attacker reached
    truth: Tensor | None = None  #: from a threat that puts the objects into the scene itself


def generators_from(draws: Tensor) -> list[torch.Generator]:
    """One for each uniform draw, where a scene needs more random numbers than it should carry."""
    return [torch.Generator().manual_seed(int(draw * 2**24)) for draw in draws.tolist()]


class Threat(ABC):
    """What an attacker may change, as parameters with one row per image or one row for all.

    Whatever is random in `apply` comes from `draws`, so that a scene can be repeated exactly.
    Expectation over transformation is a new draw at every step.
    """

    #: How many uniform numbers fix one scene.
    draw_size: int

    def draw(self, count: int, generator: torch.Generator, device: torch.device) -> Tensor:
        return torch.rand(count, self.draw_size, generator=generator).to(device)

    @abstractmethod
    def init(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Starting parameters, one row for each of these images."""

    @abstractmethod
    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        """The nearest parameters inside the budget."""

    @abstractmethod
    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        """The attacked images and the true mask."""

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of unit size, in this threat's norm, that raises a loss most."""
        return gradient.sign()

    def finish(self, parameters: Tensor, images: Tensor) -> Tensor:
        """The parameters as they would be stored with these images. Success is judged on these."""
        return parameters

    def penalty(self, parameters: Tensor, images: Tensor, draws: Tensor) -> Tensor | float:
        """A loss per row that does not depend on the model, such as printability."""
        return 0.0
