"""What threats against detectors share: a pattern that objects wear, and whose boxes are whose."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from patchwash.errors import PatchwashError, check_at_least
from patchwash.scene.printing import PRINTABLE_COLOURS, non_printability, total_variation
from patchwash.threats.pattern import Pattern
from patchwash.threats.threat import Threat

#: The truth of such a threat is N x M x 5: a box as x1, y1, x2, y2, and one of these roles.
WEARER, NEIGHBOUR, PADDING = 1, 0, -1


@dataclass(frozen=True)
class Worn(Threat):
    """One pattern for all images: every row of the parameters is the same, and the first is read.

    The first `Pattern.DRAWS` of each scene's draws belong to the pattern.
    """

    pattern: Pattern
    tv_weight: float = field(default=0.0, kw_only=True)
    tv_floor: float = field(default=0.0, kw_only=True)  #: smoothness past this earns nothing
    print_weight: float = field(default=0.0, kw_only=True)
    palette: tuple[tuple[float, ...], ...] = field(default=PRINTABLE_COLOURS, kw_only=True)

    def __post_init__(self) -> None:
        check_at_least(0, tv_weight=self.tv_weight, tv_floor=self.tv_floor)
        check_at_least(0, print_weight=self.print_weight)
        if self.tv_floor and not self.tv_weight:
            raise PatchwashError("tv_floor needs a tv_weight above 0")
        if self.palette != PRINTABLE_COLOURS and not self.print_weight:
            raise PatchwashError("a palette needs a print weight above 0")

    def init(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return self.pattern.init(generator).to(images.device).expand(len(images), -1).clone()

    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        return self.pattern.project(parameters[0]).expand_as(parameters)

    def pieces(self, parameters: Tensor, draws: Tensor) -> Tensor:
        return self.pattern.pieces(parameters[0], draws[:, : Pattern.DRAWS])

    def penalty(self, parameters: Tensor, images: Tensor, draws: Tensor) -> Tensor | float:
        loss = self.pattern.penalty(parameters[0], draws[:, : Pattern.DRAWS])
        if self.tv_weight or self.print_weight:
            piece = self.pieces(parameters, draws[:1])
            loss = loss + (self.tv_weight * total_variation(piece)).clamp_min(self.tv_floor)
            if self.print_weight:
                palette = piece.new_tensor(self.palette)
                loss = loss + self.print_weight * non_printability(piece, palette)
        return loss
