"""Limits on how any pattern looks. To combine them, put `HsvLimited` outside `Smoothed`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import clip
from patchwash.scene.camera import gaussian_blur
from patchwash.threats.expandable import repeated, toroidal_crops
from patchwash.threats.pattern import Pattern, Size


@dataclass(frozen=True)
class _Wrapper(Pattern):
    """Trains as the pattern inside does."""

    pattern: Pattern

    def __post_init__(self) -> None:
        for name in ("size", "step_size", "expandable"):
            object.__setattr__(self, name, getattr(self.pattern, name))

    @property
    def period(self) -> Size | None:
        return self.pattern.period

    def init(self, generator: torch.Generator) -> Tensor:
        return self.pattern.init(generator)

    def project(self, parameters: Tensor) -> Tensor:
        return self.pattern.project(parameters)

    def outline(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        return self.pattern.outline(parameters, size)

    def penalty(self, parameters: Tensor, draws: Tensor) -> Tensor | float:
        return self.pattern.penalty(parameters, draws)


@dataclass(frozen=True)
class Smoothed(_Wrapper):
    """Blurred by a Gaussian of `sigma` pixels of a piece. A tile is blurred around its edges."""

    sigma: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(0, sigma=self.sigma)
        if self.sigma > max(self.size):
            raise PatchwashError(f"a sigma of {self.sigma} pixels is wider than the pattern")

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        if self.period:
            (height, width), rim = self.period, math.ceil(3 * self.sigma) + 1
            wide = repeated(
                self.pattern.picture(parameters), (height + 2 * rim, width + 2 * rim), -rim
            )
            return repeated(_blurred(wide[None], self.sigma)[0, :, rim:-rim, rim:-rim], size)
        picture = self.pattern.picture(parameters, size)
        zoom = 1 if self.expandable else math.sqrt(picture[0].numel() / math.prod(self.size))
        return _blurred(picture[None], self.sigma * zoom)[0]

    def pieces(self, parameters: Tensor, draws: Tensor) -> Tensor:
        if self.period:
            return toroidal_crops(self.picture(parameters), self.size, draws)
        return _blurred(self.pattern.pieces(parameters, draws), self.sigma)


@dataclass(frozen=True)
class HsvLimited(_Wrapper):
    """Only colours within ranges of hue, saturation and value.

    The pattern's red, green and blue choose the saturation, value and hue within their ranges.
    So its shapes stay and its colours do not. Unlike clamping, this reaches every allowed colour
    without a jump at grey or a flat region beyond the limits.

    Attributes:
        hue: from and to, in degrees upwards: (330, 30) is the reds, (30, 330) all the others.
        saturation: the least and most, in [0, 1].
        value: likewise.
    """

    hue: tuple[float, float] = (0.0, 360.0)
    saturation: tuple[float, float] = (0.0, 1.0)
    value: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(abs(degrees) <= 360 for degrees in self.hue):
            raise PatchwashError(f"hue must be (from, to) in degrees up to 360, not {self.hue}")
        for name, (low, high) in (("saturation", self.saturation), ("value", self.value)):
            if not 0 <= low <= high <= 1:
                raise PatchwashError(f"{name} must be (least, most) in 0..1, not {(low, high)}")

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        return self._coloured(self.pattern.picture(parameters, size))

    def pieces(self, parameters: Tensor, draws: Tensor) -> Tensor:
        return self._coloured(self.pattern.pieces(parameters, draws))

    def _coloured(self, shares: Tensor) -> Tensor:
        red, green, blue = clip(shares).split(1, -3)
        start, end = self.hue
        span = (end - start) % 360 or 360 * (end != start)
        saturation, value = (
            low + (high - low) * share
            for (low, high), share in ((self.saturation, red), (self.value, green))
        )
        # A channel is full within 60 degrees of its own hue, and fades over the next 60.
        primaries = shares.new_tensor([0, 120, 240]).view(3, 1, 1)
        apart = (start + span * blue - primaries + 180) % 360 - 180
        fade = apart.abs() / 60 - 1
        # Exactly one channel fades at any hue. Clamping alone has no slope at multiples of 60.
        fade = fade.where(apart.detach() % 180 // 60 == 1, fade.detach().clamp(0, 1))
        return value * (1 - saturation * fade)


def _blurred(pictures: Tensor, sigma: float) -> Tensor:
    return clip(gaussian_blur(pictures, pictures.new_full((len(pictures),), sigma)))
