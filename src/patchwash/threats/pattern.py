"""What is printed: the ways in which an attacker's parameters make a picture."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import check_at_least
from patchwash.images import clip
from patchwash.models.resizing import resized

Size = tuple[int, int]


class Pattern(ABC):
    """Parameters are one flat tensor, so that the descent loop can move any pattern."""

    DRAWS: ClassVar[int] = 3  #: uniform numbers that fix one piece
    size: Size  #: of the pieces that it trains on
    step_size: ClassVar[float] = 0.03  #: what suits Adam
    expandable: ClassVar[bool] = False  #: a larger picture holds more of it, at the same grain

    @property
    def period(self) -> Size | None:
        """If it repeats without a seam, the size of one tile. That is then its natural size."""
        return None

    @abstractmethod
    def init(self, generator: torch.Generator) -> Tensor:
        """Starting parameters, on the CPU."""

    def project(self, parameters: Tensor) -> Tensor:
        return parameters

    @abstractmethod
    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        """What is saved and printed: 3 x h x w in [0, 1], by default at its natural size."""

    def pieces(self, parameters: Tensor, draws: Tensor) -> Tensor:
        """What N wearers show, N x 3 x `size`, by N x DRAWS uniform draws."""
        return self.picture(parameters, self.size).expand(len(draws), -1, -1, -1)

    def outline(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        """Where it is opaque: h x w, by default of a piece's size."""
        return parameters.new_ones(size or self.size)

    def penalty(self, parameters: Tensor, draws: Tensor) -> Tensor | float:
        """A loss of the pattern's own, such as a prior on a latent."""
        return 0.0


@dataclass(frozen=True)
class Layered(Pattern):
    """Grey plus layers that halve in resolution, so that coarse shapes form as fast as grain."""

    size: Size
    layers: int = 4
    wraps: bool = field(default=False, kw_only=True)  #: opposite edges are neighbours

    def __post_init__(self) -> None:
        check_at_least(1, patch_size=min(self.size), layers=self.layers)

    def _shapes(self) -> list[Size]:
        height, width = self.size
        return [(-(-height // 2**k), -(-width // 2**k)) for k in range(self.layers)]

    def init(self, generator: torch.Generator) -> Tensor:
        count = 3 * sum(height * width for height, width in self._shapes())
        return 0.05 * (torch.rand(count, generator=generator) - 0.5)

    def _sum(self, parameters: Tensor) -> Tensor:
        shapes = self._shapes()
        parts = parameters.split([3 * height * width for height, width in shapes])
        total = parameters.new_full((1, 3, 1, 1), 0.5)
        for part, shape in zip(parts[::-1], shapes[::-1], strict=True):
            total = self._enlarged(total, shape) + part.view(1, 3, *shape)
        return total[0]

    def _enlarged(self, layer: Tensor, shape: Size) -> Tensor:
        if not self.wraps:
            return functional.interpolate(layer, shape, mode="bilinear")
        down, across = map(_round_a_ring, layer.shape[2:], shape)
        return down.to(layer) @ layer @ across.to(layer).T

    def project(self, parameters: Tensor) -> Tensor:
        """The finest layer takes up whatever the sum overshoots."""
        total = self._sum(parameters).flatten()
        excess = functional.pad(total - total.clamp(0, 1), (0, len(parameters) - len(total)))
        return parameters - excess

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        return resized(clip(self._sum(parameters)), size)


def with_long_side(shape: Sequence[int], length: int) -> Size:
    """The size that has the proportions of a picture of ... x h x w."""
    height, width = (max(1, round(length * side / max(shape[-2:]))) for side in shape[-2:])
    return height, width


def _round_a_ring(old: int, new: int) -> Tensor:
    """The new x old weights of linear interpolation where the last sample adjoins the first."""
    apart = ((torch.arange(new)[:, None] + 0.5) * old / new - 0.5 - torch.arange(old)) % old
    return (1 - apart).relu() + (1 - (old - apart)).relu()
