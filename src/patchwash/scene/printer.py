"""What a printer and its paper or cloth do to colours, as in Xu et al.'s "Adversarial T-shirt!"."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from patchwash.data.pair_table import PairTable
from patchwash.errors import PatchwashError
from patchwash.images import clip

_TERMS = 10


@dataclass(frozen=True)
class PrinterMap:
    """Each printed channel as a quadratic polynomial of the digital red, green and blue."""

    weights: tuple[tuple[float, ...], ...]  #: 3 x 10

    @classmethod
    def fitted(cls, digital: Any, measured: Any) -> Self:
        """Least squares on K x 3 colours in [0, 1] and the K x 3 that their print showed."""
        digital, measured = (
            torch.as_tensor(side, dtype=torch.float64, device="cpu") for side in (digital, measured)
        )
        if digital.ndim != 2 or digital.shape[1] != 3 or digital.shape != measured.shape:
            raise PatchwashError(
                "digital and measured colours must both be K x 3, "
                f"not {tuple(digital.shape)} and {tuple(measured.shape)}"
            )
        if not all(((side >= 0) & (side <= 1)).all() for side in (digital, measured)):
            raise PatchwashError("colours must lie in [0, 1]: divide 0..255 values by 255")
        if len(digital) < _TERMS:
            raise PatchwashError(
                f"a printer map needs at least {_TERMS} pairs of colours, not {len(digital)}"
            )
        terms = _terms(digital.T).T
        # Below this, the rounding of 8-bit measurements alone would swing the map widely.
        if torch.linalg.matrix_rank(terms, rtol=3e-3) < _TERMS:
            raise PatchwashError(
                "the digital colours are too much alike to fix a printer map: "
                "print a chart that mixes dark, middle and bright levels of red, green and blue"
            )
        return cls(tuple(map(tuple, torch.linalg.lstsq(terms, measured).solution.T.tolist())))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From a CSV file of digital, then measured colours: hex, or R, G, B in 0..255 or 0..1."""
        table = PairTable(path, "r,g,b,r',g',b'")
        if len(columns := table.colour_columns()) == 2:
            sides = [torch.tensor(table.colours(c)).double() / 255 for c in table.ordered(columns)]
        else:
            rows = table.numbers(table.paired([["r", "red"], ["g", "green"], ["b", "blue"]]))
            for line, row in zip(table.body, rows, strict=True):
                if min(row) < 0 or max(row) > 255:
                    raise PatchwashError(f"{path}, line {line}: colours must lie in 0..255 or 0..1")
            halves = torch.tensor(rows, dtype=torch.float64).split(3, 1)
            # By the mean, so that one stray value cannot turn a chart in 0..1 black.
            sides = [side / 255 if side.mean() > 8 else side for side in halves]
            for line, row in zip(table.body, torch.cat(sides, 1), strict=True):
                if row.max() > 1:
                    raise PatchwashError(
                        f"{path}, line {line}: {row.max():g} is above 1 among colours in 0..1"
                    )
        try:
            return cls.fitted(*sides)
        except PatchwashError as error:
            raise PatchwashError(f"{path}: {error}") from error

    def __call__(self, colours: Tensor) -> Tensor:
        """How ... x 3 x H x W colours come out."""
        printed = colours.new_tensor(self.weights) @ _terms(colours.flatten(-2))
        return clip(printed.reshape(colours.shape))


def _terms(colours: Tensor) -> Tensor:
    """The ten monomials of ... x 3 x K colours, centred to keep the fit well conditioned."""
    signed = 2 * colours - 1
    constant = torch.ones_like(signed[..., :1, :])
    return torch.cat([constant, signed, signed.square(), signed * signed.roll(1, -2)], -2)
