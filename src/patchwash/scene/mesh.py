"""A textured triangle mesh."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError, check_at_least
from patchwash.scene.textures import Texture, check_indices, check_shape


@dataclass(frozen=True, eq=False)
class Mesh:
    """In metres, with y up. Azimuth 0 looks at the +z side. Faces are seen from both sides."""

    vertices: Tensor  #: V x 3
    faces: Tensor  #: F x 3 indices of vertices
    texture: Texture
    normals: Tensor | None = None  #: V x 3; by default smooth across shared vertices
    specular: float = 0.1  #: the share of a light's highlight that it reflects
    shininess: float = 10.0  #: the highlight's exponent

    def __post_init__(self) -> None:
        check_shape("vertices", self.vertices, "V", 3)
        check_indices("faces", self.faces, len(self.vertices))
        check_at_least(0, specular=self.specular, shininess=self.shininess)
        if self.normals is not None:
            check_shape("normals", self.normals, len(self.vertices), 3)
        if not self.vertices.isfinite().all():
            raise PatchwashError("vertices hold NaN or infinite coordinates")
        self.texture.check_fits(len(self.vertices), len(self.faces))

    def vertex_normals(self) -> Tensor:
        if self.normals is not None:
            return functional.normalize(self.normals, dim=1, eps=1e-30)
        first, second, third = self.vertices[self.faces].unbind(1)
        by_area = torch.linalg.cross(second - first, third - first).repeat_interleave(3, 0)
        total = torch.zeros_like(self.vertices).index_add_(0, self.faces.flatten(), by_area)
        return functional.normalize(total, dim=1, eps=1e-30)

    def to(self, device: torch.device | str) -> Self:
        texture = replace(self.texture, **_moved(self.texture, device))
        return replace(self, texture=texture, **_moved(self, device))


def _moved(holder: Any, device: torch.device | str) -> dict[str, Any]:
    values = {field.name: getattr(holder, field.name) for field in fields(holder)}
    return {name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)}
