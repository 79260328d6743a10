"""A cloth or logo that the user supplies, recoloured and bent within bounds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import product
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float, check_images, clip
from patchwash.models.resizing import resized
from patchwash.scene.bspline import SAFE_MOVE, spline_field, with_still_edges
from patchwash.threats.pattern import Pattern, Size

_MOST_BEND = SAFE_MOVE / 2  # beyond it, no control point fits between the edges
_MOST_CELLS = 8  # along the shorter side
#: For each corner of the RGB cube, the controls of a change of colour that varies over 4 x 4 cells.
_TINTS = torch.Size((8, 3, 7, 7))
_HIDDEN_WEIGHT = 1e-3


@dataclass(frozen=True, eq=False)
class Reworked(Pattern):
    """It starts as `source`, and its natural size is that of `source`.

    Attributes:
        source: grey, RGB or RGBA, C x h x w in [0, 1].
        recolour: the most by which any channel of any pixel changes. The change varies smoothly
            with the pixel's colour and place.
        bend: the farthest that any point moves, as a share of the source's shorter side. The
            deformation is a cubic B-spline that never folds and holds the edges still.
    """

    source: Tensor = field(repr=False)
    size: Size
    recolour: float = 0.15
    bend: float = 0.03
    step_size: ClassVar[float] = 0.2

    def __post_init__(self) -> None:
        check_at_least(1, patch_size=min(self.size))
        for name, most in (("recolour", 1), ("bend", _MOST_BEND)):
            if not 0 <= getattr(self, name) <= most:
                raise PatchwashError(f"{name} must lie in 0..{most}, not {getattr(self, name)}")
        shape = tuple(self.source.shape)
        if len(shape) != 3 or shape[0] not in (1, 3, 4):
            raise PatchwashError(f"the picture must be 1, 3 or 4 channels x h x w, not {shape}")
        check_images(self.source[:, None])

    def init(self, generator: torch.Generator) -> Tensor:
        rows, columns = self._inner_controls
        return torch.zeros(_TINTS.numel() + 2 * rows * columns)

    def project(self, parameters: Tensor) -> Tensor:
        tints, moves = parameters[: _TINTS.numel()], parameters[_TINTS.numel() :].view(2, -1)
        return torch.cat([tints.clamp(-1, 1), (moves / moves.norm(dim=0).clamp_min(1)).flatten()])

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        size = size or self._natural_size
        layers = self._bent(parameters, size)
        colours = layers[:3] / layers[3] if len(layers) > 3 else layers
        tints = self._split(parameters)[0]
        change = torch.zeros_like(colours)
        # Trilinear weights sum to 1, so the change is no larger than the largest control.
        corners = product(*zip(1 - colours, colours, strict=True))
        for tint, (red, green, blue) in zip(tints, corners, strict=True):
            change = change.addcmul(red * green * blue, spline_field(tint, size))
        return clip(colours + self.recolour * change)

    def outline(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        """The alpha channel, bent as the colours are: h x w, by default of a piece's size."""
        if len(self.source) < 4:
            return parameters.new_ones(size or self.size)
        return clip(self._bent(parameters, size or self.size)[4])

    def displacement(self, parameters: Tensor, size: Size) -> Tensor:
        """From each pixel to the point that it shows: (x, y) x `size`, in the source's pixels."""
        moves = with_still_edges(self._split(parameters)[1])
        return spline_field(moves * (self.bend * min(self._natural_size)), size)

    @property
    def _natural_size(self) -> Size:
        return self.source.shape[1], self.source.shape[2]

    @property
    def _inner_controls(self) -> Size:
        """As many as can make the largest move without a fold."""
        cells = SAFE_MOVE / max(self.bend, SAFE_MOVE / _MOST_CELLS)
        shorter = min(self._natural_size)
        rows, columns = (int(cells * (side / shorter)) - 1 for side in self._natural_size)
        return rows, columns

    def _split(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Within their bounds even if nothing projected them, and with their gradient."""
        bounded = self.project(parameters.detach()) + (parameters - parameters.detach())
        tints, moves = bounded.tensor_split([_TINTS.numel()])
        return tints.view(_TINTS), moves.view(2, *self._inner_controls)

    def _bent(self, parameters: Tensor, size: Size) -> Tensor:
        layers = self._layers(size, parameters.dtype, parameters.device)
        if not self.bend:
            return layers
        half_sides = layers.new_tensor(self._natural_size[::-1]) / 2
        shift = self.displacement(parameters, size).permute(1, 2, 0) / half_sides
        identity = torch.eye(2, 3).to(layers)[None]
        grid = functional.affine_grid(identity, [1, 1, *size], align_corners=False) + shift
        return functional.grid_sample(layers[None], grid, "bilinear", "border", False)[0]

    @cached_property
    def _layers(self) -> Callable[[Size, torch.dtype, torch.device], Tensor]:
        """The source at a size. It is kept, since shrinking a photo costs more than a step."""

        @lru_cache(2)
        @torch.inference_mode(False)
        def at(size: Size, dtype: torch.dtype, device: torch.device) -> Tensor:
            layers = as_float(self.source.detach()).to(device, dtype, copy=True)
            if len(layers) < 4:
                return resized(layers, size).expand(3, -1, -1)
            # Weighted, so that the colour under transparent pixels leaves no fringe.
            weight = layers[3:] + _HIDDEN_WEIGHT
            return resized(torch.cat([layers[:3] * weight, weight, layers[3:]]), size)

        return at
