"""A pattern worn flat on each object's box, as a board or a T-shirt is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError
from patchwash.images import clip, to_grey
from patchwash.models.resizing import resized
from patchwash.scene.camera import Camera
from patchwash.scene.pose import with_alpha
from patchwash.scene.printer import PrinterMap
from patchwash.scene.tps import ClothWarp
from patchwash.threats.pattern import Pattern
from patchwash.threats.threat import Attacked, generators_from
from patchwash.threats.worn import WEARER, Worn

_PLACE_DRAWS = 4
_FOLD_GRID = (48, 48)  # a warp is smooth, so it is worked out here and interpolated
_GOLDEN = (math.sqrt(5) - 1) / 2  # steps of it spread evenly, so each wearer gets its own place


@dataclass(frozen=True)
class OnBoxes(Worn):
    """The chain of Thys et al. (2019) and of Xu et al.'s T-shirt (2020), in the order below.

    Attributes:
        grain: the most noise added to each pixel of the pattern, which smooths its optimum.
        printer: what a printer makes of its colours.
        camera: light on the pattern, and in the end the photograph.
        warp: the folds of cloth.
        scale: the side of a square of its area, as a share of the box's diagonal.
        rotation: degrees, either way.
        shift: from the middle of the box, as a share of its sides: sideways, and upwards by twice
            that at most, where a chest is. The pattern's side varies by the same share.
        ambient: the largest relative change of the whole scene's brightness.
    """

    grain: float = 0.0
    printer: PrinterMap | None = None
    camera: Camera | None = None
    warp: ClothWarp | None = None
    scale: float = 0.25
    rotation: float = 20.0
    shift: float = 0.06
    ambient: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("scale", "ambient", "grain", "shift"):
            if not 0 <= getattr(self, name) <= 1:
                raise PatchwashError(f"{name} must lie in [0, 1], not {getattr(self, name)}")
        if not self.scale:
            raise PatchwashError("scale must be above 0, or nothing is worn")
        if not 0 <= self.rotation <= 180:
            raise PatchwashError(f"rotation must lie in 0..180 degrees, not {self.rotation}")

    @property
    def _sections(self) -> list[int]:
        place = _PLACE_DRAWS + (self.warp.draws if self.warp else 0)
        return [Pattern.DRAWS, Camera.DRAWS, 2, 1, place]

    @property
    def draw_size(self) -> int:  # type: ignore[override]
        return sum(self._sections)

    def draw(self, count: int, generator: torch.Generator, device: torch.device) -> Tensor:
        """A batch's first scene bears its whole penalty, so that later parts need not repeat it."""
        *first, bearing, places = super().draw(count, generator, device).split(self._sections, 1)
        bearing.zero_()[:1] = count
        return torch.cat([*first, bearing, places], 1)

    def penalty(self, parameters: Tensor, images: Tensor, draws: Tensor) -> Tensor | float:
        bearing = draws.split(self._sections, 1)[3][:, 0]
        return bearing * super().penalty(parameters, images, draws) if bearing.any() else 0.0

    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        _, conditions, scene, _, places = draws.split(self._sections, 1)
        colours, alpha = self.pieces(parameters, draws), self.pattern.outline(parameters[0])[None]
        if self.grain:
            colours = clip(colours + self.grain * _uniform_noise(colours, scene[:, 0]))
        if self.printer:
            colours = self.printer(colours)
        if self.camera:
            colours = self.camera.light(colours, conditions)
        layers = with_alpha(to_grey(colours) if images.shape[1] == 1 else colours, alpha)
        pictures, mask = [image.clone() for image in images], torch.zeros_like(images[:, :1])
        for row, number in (truth[..., 4] == WEARER).nonzero().tolist():
            place = (places[row] + number * _GOLDEN) % 1
            self._paste(pictures[row], mask[row], layers[row], truth[row, number, :4], place)
        worn = torch.stack(pictures)
        if self.ambient:
            worn = worn * (1 + self.ambient * (2 * scene[:, 1, None, None, None] - 1))
        if self.camera:
            return Attacked(self.camera.photograph(worn, conditions), mask)
        return Attacked(clip(worn), mask)

    def _paste(
        self, image: Tensor, mask: Tensor, layer: Tensor, box: Tensor, draws: Tensor
    ) -> None:
        """In place, sampling only a window around the pattern."""
        left, top, right, bottom = box.tolist()
        across, up, turn, zoom = (2 * draws[:_PLACE_DRAWS] - 1).tolist()
        side = self.scale * math.hypot(right - left, bottom - top) * (1 + zoom * self.shift)
        if side < 1:
            return
        tall = math.sqrt(layer.shape[1] / layer.shape[2])
        height, width = side * tall, side / tall
        if height < layer.shape[1]:  # a lens averages what it cannot resolve
            layer = resized(layer, (math.ceil(height), math.ceil(width)))
        middle_x = (left + right) / 2 + across * self.shift * (right - left)
        middle_y = (top + bottom) / 2 - (1 + up) * self.shift * (bottom - top)
        cos, sin = (f(math.radians(turn * self.rotation)) for f in (math.cos, math.sin))
        folds = self.warp.field(_FOLD_GRID, draws[None, _PLACE_DRAWS:]) if self.warp else None
        stretch = 1 + 1 / min(layer.shape[1:]) + (0 if folds is None else float(folds.abs().max()))
        rows, columns = (
            slice(max(0, int(middle - reach)), max(0, min(extent, math.ceil(middle + reach))))
            for middle, extent, reach in (
                (middle_y, image.shape[1], stretch * (abs(cos) * height + abs(sin) * width) / 2),
                (middle_x, image.shape[2], stretch * (abs(cos) * width + abs(sin) * height) / 2),
            )
        )
        if rows.start >= rows.stop or columns.start >= columns.stop:
            return
        y = torch.arange(rows.start, rows.stop, device=image.device)[:, None] + 0.5 - middle_y
        x = torch.arange(columns.start, columns.stop, device=image.device) + 0.5 - middle_x
        u, v = (x * cos + y * sin) * (2 / width), (y * cos - x * sin) * (2 / height)
        grid = torch.stack([u, v], -1)[None]
        if folds is not None:
            moves = functional.grid_sample(folds.movedim(3, 1), grid, "bilinear", "border", False)
            grid = grid + moves.movedim(1, 3)
        sampled = functional.grid_sample(layer[None], grid.to(layer.dtype), align_corners=False)[0]
        colour, alpha = sampled[:-1], sampled[-1:]
        image[:, rows, columns] = image[:, rows, columns].clone() * (1 - alpha) + colour
        mask[:, rows, columns] = mask[:, rows, columns].maximum(alpha.detach())


def _uniform_noise(colours: Tensor, seeds: Tensor) -> Tensor:
    generators = generators_from(seeds)
    noise = torch.stack([torch.rand(colours.shape[1:], generator=each) for each in generators])
    return 2 * noise.to(colours) - 1
