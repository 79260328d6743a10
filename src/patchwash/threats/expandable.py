"""Pixel textures that work wherever they are cut: RCA and TCA of Hu et al.

"Adversarial Texture for Fooling Person Detectors in the Physical World", CVPR 2022.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from patchwash.errors import PatchwashError, check_at_least
from patchwash.threats.pattern import Layered, Pattern, Size


class Tiled(Pattern):
    """One seamless tile, repeated. Pieces start anywhere in it and wrap around."""

    expandable: ClassVar[bool] = True

    @abstractmethod
    def one_tile(self, parameters: Tensor) -> Tensor:
        """3 x `period`."""

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        return repeated(self.one_tile(parameters), size)

    def pieces(self, parameters: Tensor, draws: Tensor) -> Tensor:
        return toroidal_crops(self.one_tile(parameters), self.size, draws)


@dataclass(frozen=True)
class Toroidal(Tiled):
    """The toroidal cropping attack (TCA). By default the tile is as large as a piece."""

    size: Size
    tile: Size | None = None

    def __post_init__(self) -> None:
        check_at_least(1, patch_size=min(self.size), tile=min(self.period))

    @property
    def period(self) -> Size:
        return self.tile or self.size

    @property
    def _pixels(self) -> Layered:
        return Layered(self.period, wraps=True)

    def init(self, generator: torch.Generator) -> Tensor:
        return self._pixels.init(generator)

    def project(self, parameters: Tensor) -> Tensor:
        return self._pixels.project(parameters)

    def one_tile(self, parameters: Tensor) -> Tensor:
        return self._pixels.picture(parameters)


@dataclass(frozen=True)
class RandomCrops(Pattern):
    """The random cropping attack (RCA). By default the cloth has twice the sides of a piece.

    The cloth does not tile, so a larger picture continues it with mirror images. Pieces that
    straddle a mirror line were not trained.
    """

    size: Size
    cloth: Size | None = None
    expandable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_at_least(1, patch_size=min(self.size))
        if self.cloth and (self.cloth[0] < self.size[0] or self.cloth[1] < self.size[1]):
            raise PatchwashError(f"a cloth of {self.cloth} cannot hold a piece of {self.size}")

    @property
    def _pixels(self) -> Layered:
        return Layered(self.cloth or (2 * self.size[0], 2 * self.size[1]))

    def init(self, generator: torch.Generator) -> Tensor:
        return self._pixels.init(generator)

    def project(self, parameters: Tensor) -> Tensor:
        return self._pixels.project(parameters)

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        cloth = self._pixels.picture(parameters)
        if size is None:
            return cloth
        for dim in (1, 2):
            cloth = torch.cat([cloth, cloth.flip(dim)], dim)
        return repeated(cloth, size)

    def pieces(self, parameters: Tensor, draws: Tensor) -> Tensor:
        return crops(self._pixels.picture(parameters), self.size, draws)


def repeated(tile: Tensor, size: Size | None, start: int = 0) -> Tensor:
    """C x `size`, cut from the endless repetition of a tile at (`start`, `start`)."""
    for dim, length in enumerate(size or (), 1):
        places = torch.arange(start, start + length, device=tile.device)
        tile = tile.index_select(dim, places % tile.shape[dim])
    return tile


def crop(picture: Tensor, size: Size, down: float, across: float) -> Tensor:
    """The piece that two uniform draws choose among all that fit."""
    for dim, length, draw in zip((1, 2), size, (down, across), strict=True):
        room = picture.shape[dim] - length
        picture = picture.narrow(dim, min(int(draw * (room + 1)), room), length)
    return picture


def crops(picture: Tensor, size: Size, draws: Tensor) -> Tensor:
    return torch.stack([crop(picture, size, *place) for place in draws[:, :2].tolist()])


def toroidal_crops(tile: Tensor, size: Size, draws: Tensor) -> Tensor:
    enough = (tile.shape[1] + size[0] - 1, tile.shape[2] + size[1] - 1)
    return crops(repeated(tile, enough), size, draws)
