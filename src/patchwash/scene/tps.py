"""How cloth bends: thin-plate splines, as in Xu et al.'s "Adversarial T-shirt!"."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.data.pair_table import PairTable
from patchwash.errors import PatchwashError, check_at_least


@dataclass(frozen=True, eq=False)
class _Spline:
    """The least bent surfaces that take K x C values at K x 2 centres."""

    centres: Tensor
    weights: Tensor

    @classmethod
    def through(cls, centres: Tensor, values: Tensor) -> Self:
        upper = _terms(centres, centres)
        system = torch.cat([upper, functional.pad(upper[:, -3:].T, (0, 3))])
        return cls(centres, torch.linalg.solve(system, functional.pad(values, (0, 0, 0, 3))))

    def __call__(self, points: Tensor) -> Tensor:
        return _terms(points, self.centres.to(points)) @ self.weights.to(points)


@dataclass(frozen=True)
class ClothWarp:
    """Random bends, or those measured on a garment. The cloth spans [-1, 1], as in `grid_sample`.

    Attributes:
        strength: the farthest that a control point moves along each axis, in half sides.
        points: control points along each side.
        frames: the measured warps, from `fitted` or `load`. They replace the random ones.
    """

    strength: float = 0.1
    points: int = 5
    frames: tuple[_Spline, ...] = field(default=(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.strength <= 1:
            raise PatchwashError(f"a warp's strength must lie in [0, 1], not {self.strength}")
        check_at_least(2, points=self.points)

    @classmethod
    def fitted(cls, pairs: Any) -> Self:
        """From K x 4 rows of x, y on the flat cloth and x', y' as worn, or a list of such frames.

        Units are free. The box around the flat points becomes the cloth, and each frame's overall
        shift and scale are removed.
        """
        several = len(pairs) and torch.as_tensor(pairs[0]).ndim > 1
        frames = enumerate(pairs if several else [pairs], 1)
        return cls._from_frames({f"frame {number}": frame for number, frame in frames})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From a CSV file of x, y, x', y'. A column headed "frame" tells photographs apart."""
        table = PairTable(path, "frame,x,y,x',y'")
        named = table.headed("frame", "photo", "image")
        named = [column for column in named if column not in table.headed("x", "y")][:1]
        rows = table.numbers(table.paired([["x"], ["y"]], besides=named))
        frames = defaultdict(list)
        for name, row in zip(table.cells(*named) if named else [""] * len(rows), rows, strict=True):
            frames[f"{path}, frame {name.casefold()}" if named else str(path)].append(row)
        return cls._from_frames(frames)

    @classmethod
    def _from_frames(cls, frames: dict[str, Any]) -> Self:
        checked = [_checked(name, pairs) for name, pairs in frames.items()]
        low, high = torch.cat(checked)[:, :2].aminmax(dim=0)
        splines = []
        for pairs in checked:
            flat, worn = pairs.split(2, 1)
            worn = worn - worn.mean(0)
            worn = worn * (flat - flat.mean(0)).norm() / worn.norm() + flat.mean(0)
            flat, worn = (2 * (side - low) / (high - low) - 1 for side in (flat, worn))
            splines.append(_Spline.through(worn, flat - worn))
        return cls(frames=tuple(splines))

    @property
    def draws(self) -> int:
        """How many uniform numbers fix one warp."""
        return 1 if self.frames else 2 * self.points**2

    def displacement(self, points: Tensor, draws: Tensor) -> Tensor:
        """What to add to N x ... x 2 worn points (x, y) to find them on the flat cloth."""
        if self.frames:
            chosen = zip(self._chosen(draws), points, strict=True)
            return torch.stack([frame(some) for frame, some in chosen])
        shares = _control_grid(self.points)(points.reshape(len(points), -1, 2))
        return (shares @ self._moves(draws).to(shares)).view(points.shape)

    def field(self, size: tuple[int, int], draws: Tensor) -> Tensor:
        """`displacement` at the pixel centres of a picture, N x h x w x 2, and much faster."""
        height, width = size
        splines = self._chosen(draws) if self.frames else [_control_grid(self.points)]
        sampled = [_on_pixels(spline, height, width, draws.device) for spline in splines]
        if self.frames:
            return torch.stack(sampled).to(draws)
        moves = self._moves(draws).transpose(0, 1).flatten(1)
        return (sampled[0].to(draws) @ moves).view(height, width, -1, 2).permute(2, 0, 1, 3)

    def _moves(self, draws: Tensor) -> Tensor:
        return self.strength * (2 * draws - 1).reshape(len(draws), self.points**2, 2)

    def _chosen(self, draws: Tensor) -> list[_Spline]:
        count = len(self.frames)
        return [self.frames[min(int(draw * count), count - 1)] for draw in draws[:, 0].tolist()]


def _terms(points: Tensor, centres: Tensor) -> Tensor:
    """r^2 log r^2 for each centre, then 1, x and y."""
    x, y = points[..., :1], points[..., 1:]
    squares = (x - centres[:, 0]).square() + (y - centres[:, 1]).square()
    return torch.cat([squares * squares.clamp_min(1e-20).log(), torch.ones_like(x), points], -1)


def _grid(xs: Tensor, ys: Tensor) -> Tensor:
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


@cache
def _control_grid(points: int) -> _Spline:
    """Gives each control point's share in the movement of any point."""
    steps = torch.linspace(-1, 1, points, dtype=torch.float64)
    return _Spline.through(_grid(steps, steps).view(-1, 2), torch.eye(points**2).double())


@lru_cache(maxsize=64)
def _on_pixels(spline: _Spline, height: int, width: int, device: torch.device) -> Tensor:
    xs, ys = ((2 * torch.arange(count) + 1) / count - 1 for count in (width, height))
    return spline(_grid(xs, ys).to(device))


def _checked(name: str, rows: Any) -> Tensor:
    pairs = torch.as_tensor(rows, dtype=torch.float64, device="cpu")
    if pairs.ndim != 2 or pairs.shape[1] != 4 or not pairs.isfinite().all():
        raise PatchwashError(
            f"{name}: point pairs must be rows of four finite numbers x, y, x', y'"
        )
    pairs = pairs.unique(dim=0)
    for side, points in zip(("flat", "worn"), pairs.split(2, 1), strict=True):
        if len(points) < 3 or torch.linalg.matrix_rank(points - points.mean(0), rtol=1e-3) < 2:
            raise PatchwashError(f"{name}: a warp needs three {side} points that are not in line")
        distinct, counts = points.unique(dim=0, return_counts=True)
        if counts.max() > 1:
            x, y = distinct[counts.argmax()].tolist()
            raise PatchwashError(
                f"{name}: the {side} point ({x:g}, {y:g}) has two partners: remove one, "
                "or tell photographs apart in a column headed 'frame'"
            )
    return pairs
