"""Any textured meshes, changed a little in colour, then printed, posed and photographed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from patchwash.images import as_float, round_to_8_bits, to_grey
from patchwash.models.resizing import resized
from patchwash.scene.mesh import Mesh
from patchwash.scene.shading import Rendering, shade
from patchwash.scene.stage import Scene
from patchwash.scene.studio import LIGHT_DRAWS, between, check_range, lights
from patchwash.scene.textures import AtlasTexture, Texture, UVTexture, VertexTexture
from patchwash.scene.view import View
from patchwash.threats.conditions import Conditions
from patchwash.threats.threat import Attacked, Threat

_SHIFT = 0.05
_CACHE_MB = 64  # the penalty sees a pass's views again


@dataclass(frozen=True)
class Orbit:
    """The range of an object's poses: degrees, and multiples of the distance where it just fits."""

    azimuth: tuple[float, float] = (0.0, 360.0)
    elevation: tuple[float, float] = (-15.0, 45.0)
    roll: tuple[float, float] = (-15.0, 15.0)
    distance: tuple[float, float] = (0.85, 1.2)

    DRAWS = 6

    def __post_init__(self) -> None:
        for name, limits in vars(self).items():
            check_range(name, limits, 0.1 if name == "distance" else -math.inf)

    def view(self, scene: Scene, size: Sequence[int], draws: Tensor) -> View:
        ranges = zip([*vars(self).values(), *[(-_SHIFT, _SHIFT)] * 2], draws.cpu(), strict=True)
        azimuth, elevation, roll, distance, right, down = (float(between(*r)) for r in ranges)
        pose = np.array(scene.orbit().pose)
        fits = (pose @ [*scene.centre, 1])[2]
        view = scene.orbit(azimuth, elevation, distance * fits, size, shift=(right, down))
        cos, sin = math.cos(math.radians(roll)), math.sin(math.radians(roll))
        pose = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) @ view.pose
        return View.pinhole(view.intrinsics, pose[:, :3], pose[:, 3], size, view.near)


class Repainted(Threat):
    """Parameters are the changes of all textures, flat. Every row is the same; the first is read.

    A UV picture's change is `resolution` texels long, and the search sees the picture at that size.
    """

    def __init__(
        self,
        meshes: Sequence[Mesh],
        eps: float,
        lab_weight: float,
        resolution: int,
        orbit: Orbit,
        conditions: Conditions,
    ) -> None:
        self.scene, self.orbit = Scene(meshes, cache_mb=_CACHE_MB), orbit
        self.eps, self.lab_weight, self.conditions = eps, lab_weight, conditions
        self.draw_size = Orbit.DRAWS + conditions.draws
        textures = {id(mesh.texture.values): mesh.texture for mesh in meshes}
        self._owners = [list(textures).index(id(mesh.texture.values)) for mesh in meshes]
        self._searched, self.originals = [], []  # 3 x h x w for each tensor of colours
        for texture in textures.values():
            small = colours = as_float(_planes(texture).detach())
            if isinstance(texture, UVTexture):
                zoom = resolution / max(colours.shape[1:])
                height, width = (max(1, round(zoom * side)) for side in colours.shape[1:])
                small = resized(colours, (height, width))
                colours = small if zoom > 1 else colours
            self._searched.append(round_to_8_bits(small))
            self.originals.append(round_to_8_bits(colours))
        self._flat = torch.cat([each.flatten() for each in self._searched])

    def init(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return self._flat.new_zeros(len(images), len(self._flat))

    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        return parameters.clamp(-self.eps, self.eps).clamp(-self._flat, 1 - self._flat)

    def finished(self, parameters: Tensor) -> list[Tensor]:
        """Like `originals`: at full size, in 8 bits, and still within eps."""
        most, done = math.floor(255 * self.eps + 1e-4), []
        for original, change in zip(self.originals, self._split(parameters), strict=True):
            levels = (255 * resized(change, (original.shape[1], original.shape[2]))).round()
            done.append(round_to_8_bits(original + levels.clamp(-most, most) / 255))
        return done

    def meshes(self, colours: Sequence[Tensor]) -> list[Mesh]:
        pairs = zip(self.scene.meshes, self._owners, strict=True)
        return [replace(mesh, texture=_like(mesh.texture, colours[n])) for mesh, n in pairs]

    def render(self, colours: Sequence[Tensor], backgrounds: Tensor, draws: Tensor) -> Rendering:
        """Up to the lens."""
        poses, own = draws[:, : Orbit.DRAWS], draws[:, Orbit.DRAWS :]
        views = [self.orbit.view(self.scene, backgrounds.shape[2:], each) for each in poses]
        printed = zip(*(self.conditions.printed(each[None], own) for each in colours), strict=True)
        pairs = list(enumerate(zip(self.scene.meshes, self._owners, strict=True)))
        worn = [{i: _like(mesh.texture, each[n]) for i, (mesh, n) in pairs} for each in printed]
        seen = [self.scene.rasterise(view) for view in views]
        return shade(seen, worn, lights(own[:, :LIGHT_DRAWS]), backgrounds)

    def photograph(self, shown: Rendering, channels: int, draws: Tensor) -> Attacked:
        images = to_grey(shown.images) if channels == 1 else shown.images
        images = self.conditions.photographed(images, draws[:, Orbit.DRAWS :])
        return Attacked(images, shown.masks.sum(1, keepdim=True))

    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        shown = self.render(self._split(self._flat + parameters[0]), images, draws)
        return self.photograph(shown, images.shape[1], draws)

    def penalty(self, parameters: Tensor, images: Tensor, draws: Tensor) -> Tensor | float:
        if not self.lab_weight:
            return 0.0
        images, draws = images[:1], draws[:1]  # one view stands for the pass, to save time
        changed = self.render(self._split(self._flat + parameters[0]), images, draws)
        return self.lab_weight * seen_distance(changed, self.render(self._searched, images, draws))

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([each.numel() for each in self._searched])
        return [part.view(each.shape) for part, each in zip(parts, self._searched, strict=True)]


def lab_distance(first: Tensor, second: Tensor) -> Tensor:
    """The root mean square of CIE76 delta E between two 3 x P sets of sRGB colours; 0 for none."""
    from kornia.color import rgb_to_lab  # takes most of a second to import

    change = rgb_to_lab(first[:, None]) - rgb_to_lab(second[:, None])
    return torch.linalg.vector_norm(change) / max(first.shape[1], 1) ** 0.5


def seen_distance(first: Rendering, second: Rendering) -> Tensor:
    """For each of the same N views, `lab_distance` over the pixels that show the object."""
    pixels = [mask.sum(0).flatten().nonzero()[:, 0] for mask in first.masks]
    views = zip(first.images.flatten(2), second.images.flatten(2), pixels, strict=True)
    return torch.stack(
        [lab_distance(a.index_select(1, at), b.index_select(1, at)) for a, b, at in views]
    )


def _planes(texture: Texture) -> Tensor:
    """The colours as 3 x h x w."""
    values = texture.values
    return values if isinstance(texture, UVTexture) else values.reshape(-1, 3).T[:, None]


def _like(texture: Texture, planes: Tensor) -> Texture:
    if isinstance(texture, UVTexture):
        return replace(texture, image=planes)
    kind = AtlasTexture if isinstance(texture, AtlasTexture) else VertexTexture
    return kind(planes[:, 0].T.reshape(texture.values.shape))
