"""A pattern that is finished: a saved patch or texture, or a control to compare it with."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from patchwash.data.patch_file import StoredPatch
from patchwash.errors import PatchwashError
from patchwash.images import round_to_8_bits
from patchwash.models.resizing import resized
from patchwash.threats.expandable import crops, repeated, toroidal_crops
from patchwash.threats.pattern import Pattern, Size, with_long_side

_FINEST = 512  # pixels that a wearer shows of a patch: each gets its own copy, so a photo is shrunk


@dataclass(frozen=True, eq=False)
class Printed(Pattern):
    """It has no parameters. Wearers show it whole or, if it is a cloth, a random `piece` of it."""

    colours: Tensor = field(repr=False)
    alpha: Tensor = field(repr=False)
    piece: Size | None = None
    tiles: bool = False

    def __post_init__(self) -> None:
        whole = with_long_side(self.colours.shape, min(_FINEST, max(self.colours.shape[1:])))
        object.__setattr__(self, "size", self.piece or whole)
        object.__setattr__(self, "expandable", bool(self.piece))

    @classmethod
    def of(cls, pattern: Pattern, parameters: Tensor) -> Self:
        """A trained pattern, as its PNG will hold it."""
        colours = round_to_8_bits(pattern.picture(parameters))
        alpha = round_to_8_bits(pattern.outline(parameters, (colours.shape[1], colours.shape[2])))
        piece = pattern.size if pattern.expandable else None
        return cls(colours, alpha, piece, bool(pattern.period))

    @classmethod
    def stored(cls, patch: StoredPatch) -> Self:
        match patch.recipe.get("piece"):
            case None:
                return cls(patch.colours, patch.outline)
            case [int(height), int(width)] if min(height, width) > 0:
                return cls(
                    patch.colours, patch.outline, (height, width), patch.recipe.get("tiles") is True
                )
        raise PatchwashError(f"the recipe inside {patch.name} is damaged")

    def describe(self) -> dict[str, Any]:
        """What `stored` needs in a saved patch's recipe."""
        return {"piece": self.piece, "tiles": self.tiles}

    def control(self, kind: str, seed: int = 0) -> "Printed":
        """The same shape in "grey", or in "random" pixels."""
        noise = torch.rand(self.colours.shape, generator=torch.Generator().manual_seed(seed))
        colours = noise if kind == "random" else torch.full_like(noise, 0.5)
        return Printed(round_to_8_bits(colours), self.alpha, self.piece, self.tiles)

    @property
    def period(self) -> Size | None:
        return (self.colours.shape[1], self.colours.shape[2]) if self.tiles else None

    def init(self, generator: torch.Generator) -> Tensor:
        return torch.zeros(0)

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        return (repeated if self.piece else resized)(self.colours.to(parameters), size)

    def outline(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        if self.piece:
            return super().outline(parameters, size)
        return resized(self.alpha.to(parameters)[None], size or self.size)[0]

    def pieces(self, parameters: Tensor, draws: Tensor) -> Tensor:
        if not self.piece:
            return super().pieces(parameters, draws)
        fits = all(
            have >= need for have, need in zip(self.colours.shape[1:], self.piece, strict=True)
        )
        cut = crops if fits and not self.tiles else toroidal_crops
        return cut(self.colours.to(parameters), self.piece, draws)
