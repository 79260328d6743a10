"""The built-in figure before a camera, in any of its poses and builds."""

import math
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from patchwash.errors import PatchwashError, check_at_least
from patchwash.scene.figure import Figure
from patchwash.scene.light import Light
from patchwash.scene.panels import plain_texture
from patchwash.scene.stage import Scene
from patchwash.scene.visibility import Visibility

Names = str | Iterable[str]

CLOTH = 1  #: among the figure's meshes
LIGHT_DRAWS, PLACE_DRAWS = 7, 3
NEAREST = 1.0  #: metres; any closer, and the camera could be inside an arm
_ELEVATIONS = (-5.0, 20.0)
_SHIFT = (0.15, 0.04)  # of the picture's width and height


class Studio:
    """A shot is a row of: the index in `figures`, azimuth, elevation, distance, and two shifts."""

    def __init__(
        self, poses: Names, builds: Names, device: torch.device, cache_mb: float = 0
    ) -> None:
        self.figures = [Figure(*each) for each in product(listed(poses), listed(builds))]
        if not self.figures:
            raise PatchwashError("at least one pose and one build are needed")
        plain, share = plain_texture(2).to(device), cache_mb / len(self.figures)
        self._scenes = [Scene(each.meshes(plain), cache_mb=share) for each in self.figures]

    def rasterise(self, shots: Tensor, size: Sequence[int]) -> list[Visibility]:
        seen = []
        for figure, azimuth, elevation, distance, right, down in shots.tolist():
            scene = self._scenes[int(figure)]
            view = scene.orbit(azimuth, elevation, distance, size, shift=(right, down))
            seen.append(scene.rasterise(view))
        return seen


def shots(figures: Tensor, azimuths: Tensor, distances: Tensor, draws: Tensor) -> Tensor:
    """N shots, with the camera's height and aim from N x PLACE_DRAWS uniform draws."""
    elevations = between(_ELEVATIONS, draws[:, 0])
    shifts = (2 * draws[:, 1:] - 1) * draws.new_tensor(_SHIFT)
    return torch.column_stack([figures, azimuths, elevations, distances, shifts])


def lights(draws: Tensor) -> list[Light]:
    """From dull to sunny, slightly tinted, from above and either side: N x LIGHT_DRAWS draws."""
    made = []
    for ambient, diffuse, side, height, *tints in draws.tolist():
        red, green, blue = ((0.35 + 0.35 * ambient) * (0.92 + 0.16 * each) for each in tints)
        direction = (2.4 * side - 1.2, 0.1 + height, 1.0)
        made.append(Light((red, green, blue), 0.25 + 0.35 * diffuse, direction=direction))
    return made


def between(limits: tuple[float, float], draws: Tensor) -> Tensor:
    return limits[0] + (limits[1] - limits[0]) * draws


def check_range(name: str, limits: tuple[float, float], least: float = -math.inf) -> None:
    if np.shape(limits) != (2,) or not np.isfinite(limits).all() or limits[0] > limits[1]:
        raise PatchwashError(f"{name} must be (least, most), not {limits}")
    check_at_least(least, **{name: limits[0]})


def listed(names: Names) -> list[str]:
    return [name.strip().lower() for name in ([names] if isinstance(names, str) else names)]


def picture_size(size: int | Sequence[int]) -> tuple[int, int]:
    if np.shape(size) not in ((), (2,)):
        raise PatchwashError(f"size must be one number or (height, width), not {size}")
    height, width = np.broadcast_to(size, 2).tolist()
    check_at_least(16, size=min(height, width))
    return int(height), int(width)
