"""What happens to a texture between its file and a photograph of it."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from patchwash.images import clip
from patchwash.scene.camera import Camera
from patchwash.scene.panels import panels
from patchwash.scene.printer import PrinterMap
from patchwash.scene.studio import LIGHT_DRAWS
from patchwash.scene.tps import ClothWarp

_FOLD_CELLS = 48


@dataclass(frozen=True)
class Conditions:
    """One scene's draws are the light's, then the camera's, then the warp's.

    Attributes:
        printer: what a printer makes of the colours.
        camera: random errors of the printed colours, and in the end the photograph.
        warp: the folds of the figure's cloth. It spans each panel.
    """

    printer: PrinterMap | None = None
    camera: Camera | None = None
    warp: ClothWarp | None = None

    @property
    def draws(self) -> int:
        return LIGHT_DRAWS + Camera.DRAWS + (self.warp.draws if self.warp else 0)

    def printed(self, colours: Tensor, draws: Tensor) -> list[Tensor]:
        """Each scene's 3 x h x w, from 1 or N of them. Equal ones are one tensor, filtered once."""
        if self.printer:
            colours = self.printer(colours)
        if self.camera:
            colours = self.camera.light(colours, _camera_draws(draws))
        return list(colours) * (len(draws) // len(colours))

    def folds(self, draws: Tensor) -> list[Tensor | None]:
        """Each scene's `UVTexture.offsets`."""
        if not self.warp:
            return [None] * len(draws)
        places, half_sides = (each.to(draws) for each in _places_in_panels())
        own = draws[:, LIGHT_DRAWS + Camera.DRAWS :]
        moves = self.warp.displacement(places.expand(len(draws), -1, -1, -1), own)
        return list((moves * half_sides).permute(0, 3, 1, 2))

    def photographed(self, images: Tensor, draws: Tensor) -> Tensor:
        return self.camera.photograph(images, _camera_draws(draws)) if self.camera else clip(images)


def _camera_draws(draws: Tensor) -> Tensor:
    return draws[:, LIGHT_DRAWS : LIGHT_DRAWS + Camera.DRAWS]


@cache
@torch.inference_mode(False)
def _places_in_panels() -> tuple[Tensor, Tensor]:
    """For a grid over the texture: (x, y down) in the nearest panel, and the u and v of a unit."""
    boxes = torch.tensor([panel.box for panel in panels()])
    middles, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    steps = (torch.arange(_FOLD_CELLS) + 0.5) / _FOLD_CELLS
    points = torch.stack(torch.meshgrid(steps, 1 - steps, indexing="xy"), -1)
    owner = ((points[:, :, None] - middles).abs() - halves).amax(3).argmin(2)
    units = halves[owner] * torch.tensor([1, -1])
    return ((points - middles[owner]) / units).clamp(-1, 1), units
