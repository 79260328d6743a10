"""A pattern worn flat on each object's box, as a board or a T-shirt is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import clip, to_grey
from patchwash.scene.camera import Camera
from patchwash.scene.pose import with_alpha
from patchwash.scene.printer import PrinterMap
from patchwash.scene.tps import ClothWarp
from patchwash.threats.pattern import Pattern, resized
from patchwash.threats.threat import Attacked
from patchwash.threats.worn import WEARER, Worn

_PLACE_DRAWS = 4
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
            that at most, where a chest is.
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
        check_at_least(0, grain=self.grain, rotation=self.rotation, shift=self.shift)
        for name, value in (("scale", self.scale), ("ambient", self.ambient)):
            if not 0 <= value <= 1:
                raise PatchwashError(f"{name} must lie in [0, 1], not {value}")

    @property
    def _sections(self) -> list[int]:
        return [
            Pattern.DRAWS,
            Camera.DRAWS,
            2,
            _PLACE_DRAWS + (self.warp.draws if self.warp else 0),
        ]

    @property
    def draw_size(self) -> int:  # type: ignore[override]
        return sum(self._sections)

    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        _, conditions, scene, places = draws.split(self._sections, 1)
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
        reach = math.hypot(height, width) * (0.65 if self.warp else 0.5) + 1
        rows, columns = (
            slice(max(0, int(middle - reach)), max(0, min(extent, math.ceil(middle + reach))))
            for middle, extent in zip((middle_y, middle_x), image.shape[1:], strict=True)
        )
        if rows.start >= rows.stop or columns.start >= columns.stop:
            return
        y = torch.arange(rows.start, rows.stop, device=image.device)[:, None] + 0.5 - middle_y
        x = torch.arange(columns.start, columns.stop, device=image.device) + 0.5 - middle_x
        cos, sin = (f(math.radians(turn * self.rotation)) for f in (math.cos, math.sin))
        u, v = (x * cos + y * sin) * (2 / width), (y * cos - x * sin) * (2 / height)
        grid = torch.stack([u, v], -1)[None]
        if self.warp:
            grid = grid + self.warp.displacement(grid.clamp(-1, 1), draws[None, _PLACE_DRAWS:])
        sampled = functional.grid_sample(layer[None], grid.to(layer.dtype), align_corners=False)[0]
        colour, alpha = sampled[:-1], sampled[-1:]
        image[:, rows, columns] = image[:, rows, columns].clone() * (1 - alpha) + colour
        mask[:, rows, columns] = mask[:, rows, columns].maximum(alpha.detach())


def _uniform_noise(colours: Tensor, seeds: Tensor) -> Tensor:
    generators = (torch.Generator().manual_seed(int(seed * 2**24)) for seed in seeds.tolist())
    noise = torch.stack([torch.rand(colours.shape[1:], generator=each) for each in generators])
    return 2 * noise.to(colours) - 1
