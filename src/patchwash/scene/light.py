"""Phong's reflection model, for each pixel or for each vertex."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patchwash.errors import PatchwashError
from patchwash.scene.mesh import Mesh
from patchwash.scene.textures import pick
from patchwash.scene.visibility import Visibility, reflected, transform, unit

Strength = float | tuple[float, float, float]


@dataclass(frozen=True)
class Light:
    """A distant lamp and the light around it. Each strength is one number, or red, green, blue."""

    ambient: Strength = 0.55
    diffuse: Strength = 0.45
    specular: Strength = 0.4
    #: Towards the lamp, as the viewer has it: x to the right, y up, z back at the viewer.
    direction: tuple[float, float, float] = (-0.4, 0.6, 1.0)

    def __post_init__(self) -> None:
        if len(self.direction) != 3 or not 0 < math.hypot(*self.direction) < math.inf:
            raise PatchwashError(f"direction must be 3 numbers, not all 0, not {self.direction}")
        for name in ("ambient", "diffuse", "specular"):
            strength = np.asarray(getattr(self, name))
            if strength.shape not in ((), (3,)) or not (strength >= 0).all():
                raise PatchwashError(f"{name} must be one or three numbers from 0 up")

    def reflect(self, mesh: Mesh, directions: Tensor) -> tuple[Tensor, Tensor]:
        """A colour c is seen as `gain * c + glare`. Both are 1 or 3 x P.

        `directions` are as `Fragments.directions` gives them.
        """
        lamp = np.multiply(self.direction, (1, -1, -1)) / math.hypot(*self.direction)
        facing, alignment = (directions * directions.new_tensor(lamp[:, None])).sum(1)
        # The bounds keep clear of subnormal numbers, which are slow.
        power = alignment.clamp_(1e-9, 1).log_().mul_(mesh.shininess).clamp_min_(-40)
        highlight = power.exp_().mul_(facing.clamp_min_(0).sign())
        strengths = np.broadcast_arrays(self.ambient, self.diffuse, self.specular)
        ambient, diffuse, specular = directions.new_tensor(np.reshape(strengths, (3, -1, 1)))
        return (diffuse * facing).add_(ambient), highlight * (mesh.specular * specular)


def phong(light: Light, seen: Visibility, index: int) -> tuple[Tensor, Tensor]:
    """Light each fragment of a mesh by its own normal."""
    return light.reflect(seen.meshes[index], seen.parts[index].directions())


def gouraud(light: Light, seen: Visibility, index: int) -> tuple[Tensor, Tensor]:
    """Light the corners of each fragment's face, and blend the results."""
    geometry, part, mesh = seen.geometry, seen.parts[index], seen.meshes[index]
    pose = geometry.vertices.new_tensor(seen.view.pose)
    corners = (part.spots.corners(mesh.faces) + geometry.first_vertex[index]).flatten()
    rays = unit(transform(pose[:, :3], pick(geometry.vertices, corners)) + pose[:, 3:])
    normals = transform(pose[:, :3], pick(geometry.normals, corners)).view(3, 3, -1)
    weights, seen_side = part.spots.corner_weights(), part.directions()[0]
    side = ((normals * weights).sum(1) * seen_side).sum(0).sign()
    normals = unit(normals * side + 1e-4 * seen_side[:, None]).flatten(1)
    gain, glare = (
        (each.view(len(each), 3, -1) * weights).sum(1)
        for each in light.reflect(mesh, torch.stack([normals, reflected(rays, normals)]))
    )
    return gain, glare


SHADINGS = {"phong": phong, "gouraud": gouraud}
