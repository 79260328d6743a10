"""The square windows that a guard masks, on a grid of cells an eighth of their side."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError

_CELLS = 8
_DEFAULT_PATCH = 50 / 224  # of the short side
_TURNED = 1.28  # a square turned by 20 degrees is this much wider


@dataclass(frozen=True)
class Windows:
    """Centres are N x 2: the row and the column, in pixels."""

    size: tuple[int, int]
    side: int

    @classmethod
    def covering(cls, images: Tensor, patch_size: int | None) -> "Windows":
        height, width = images.shape[2:]
        patch = patch_size or _DEFAULT_PATCH * min(height, width)
        side = max(1, round(_TURNED * patch))
        if side >= min(height, width) or min(height, width) < _CELLS:
            raise PatchwashError(
                f"images of {height} x {width} px are too small to guard "
                f"against a patch of {patch:.0f} px"
            )
        return cls((height, width), side)

    @property
    def grid(self) -> tuple[int, int]:
        rows, columns = (min(each, round(each * _CELLS / self.side)) for each in self.size)
        return rows, columns

    def smoothed(self, maps: Tensor) -> Tensor:
        """Each cell's mean over about a patch, with most weight in the middle."""
        for side in (5, 3):
            maps = functional.avg_pool2d(functional.pad(maps, (side // 2,) * 4, "reflect"), side, 1)
        return maps

    def peaks(self, evidence: Tensor) -> Tensor:
        """The centre of the highest cell of each N x 1 x grid map."""
        cells = torch.stack(torch.unravel_index(evidence.flatten(1).argmax(1), self.grid), 1)
        return (cells + 0.5) * self._cell(cells.device)

    def read(self, maps: Tensor, centres: Tensor) -> Tensor:
        """Each N x 1 x grid map's value at its centre."""
        rows, columns = (centres / self._cell(centres.device)).long().T
        return maps[torch.arange(len(maps)), 0, rows, columns]

    def near(self, centres: Tensor, sides: float) -> Tensor:
        """N x 1 x grid: the cells within so many window sides of the centres."""
        cell, close = self._cell(centres.device), []
        for axis, count in enumerate(self.grid):
            middles = (torch.arange(count, device=centres.device) + 0.5) * cell[axis]
            close.append((middles - centres[:, axis, None]).abs() <= sides * self.side)
        return close[0][:, None, :, None] & close[1][:, None, None]

    def tiling(self, device: torch.device) -> Tensor:
        """The centres of windows that cover the image and overlap by at least a third."""
        half, axes = self.side / 2, []
        for length in self.size:
            count = 1 + math.ceil(1.5 * (length - self.side) / self.side)
            axes.append(torch.linspace(half, length - half, count, device=device))
        return torch.cartesian_prod(*axes)

    def masks(self, centres: Tensor) -> Tensor:
        """N x 1 x H x W. A window at the edge moves inside."""
        inside = []
        for length, middle in zip(self.size, centres.T, strict=True):
            first = (middle - self.side / 2).round().clamp_max(length - self.side).clamp_min(0)
            offsets = torch.arange(length, device=centres.device) - first[:, None]
            inside.append((offsets >= 0) & (offsets < self.side))
        return inside[0][:, None, :, None] & inside[1][:, None, None]

    def _cell(self, device: torch.device) -> Tensor:
        return torch.tensor(self.size, device=device) / torch.tensor(self.grid, device=device)
