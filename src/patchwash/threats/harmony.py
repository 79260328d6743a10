"""The palettes of colour theory, for any pattern."""

import math

import torch
from torch import Tensor

from patchwash.errors import PatchwashError, check_choice
from patchwash.images import clip
from patchwash.threats.limited import HsvLimited
from patchwash.threats.pattern import Pattern

#: The first and last hue of each scheme, in degrees from the chosen one.
SCHEMES = {"monochrome": (0, 0), "analogous": (-30, 30), "complementary": (0, 180)}


class Harmony(HsvLimited):
    """Tints and shades of one hue, of the hues within 30 degrees of it, or of it and its opposite.

    `hue` is in degrees: 0 is red, 120 green and 240 blue. As in `HsvLimited`, the pattern's shapes
    stay and its colours do not.
    """

    def __init__(self, pattern: Pattern, scheme: str, hue: float = 220.0) -> None:
        self.scheme = scheme.lower()
        check_choice("colour scheme", self.scheme, SCHEMES)
        if not math.isfinite(hue):
            raise PatchwashError(f"hue must be a number of degrees, not {hue}")
        first, last = ((hue + offset) % 360 for offset in SCHEMES[self.scheme])
        super().__init__(pattern, (first, last))

    def _coloured(self, shares: Tensor) -> Tensor:
        if self.scheme == "complementary":
            # A signed saturation passes from one hue to the other through grey, without a jump.
            red, green, _ = clip(shares).split(1, -3)
            signed, opposite = 2 * red - 1, red < 0.5
            shares = torch.cat([torch.where(opposite, -signed, signed), green, opposite], -3)
        return super()._coloured(shares)
