"""Garments coloured by face or by vertex, and baked into their UV texture at every step.

What is trained is then what is exported: a conversion afterwards would lose much of the attack.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchwash.images import clip
from patchwash.models.resizing import resized
from patchwash.scene.figure import Figure
from patchwash.scene.mesh import Mesh
from patchwash.scene.mipmap import Taps
from patchwash.scene.panels import nearest_marked
from patchwash.scene.stage import Scene
from patchwash.scene.studio import CLOTH
from patchwash.scene.textures import AtlasTexture, Texture, UVTexture, VertexTexture, pick
from patchwash.scene.view import View
from patchwash.threats.pattern import Pattern, Size

ATLAS_SIDE = 2  #: texels along a face; at 2, each is about 1 cm wide


@dataclass(frozen=True)
class Baked(Pattern):
    """`kind` is "atlas" or "vertex". `size` is that of the square UV texture."""

    kind: str
    size: Size
    step_size: ClassVar[float] = 0.1

    def init(self, generator: torch.Generator) -> Tensor:
        cloth = self._cloth
        count = len(cloth.faces) * ATLAS_SIDE**2 if self.kind == "atlas" else len(cloth.vertices)
        return 0.45 + 0.1 * torch.rand(3 * count, generator=generator)

    def project(self, parameters: Tensor) -> Tensor:
        return parameters.clamp(0, 1)

    def texture(self, parameters: Tensor) -> Texture:
        if self.kind == "atlas":
            return AtlasTexture(parameters.view(-1, ATLAS_SIDE, ATLAS_SIDE, 3))
        return VertexTexture(parameters.view(-1, 3))

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        indices, weights, sources = (each.to(parameters.device) for each in self._baking)
        colours = Taps(indices, weights).read(self.texture(parameters).table(int(indices.max())))
        return resized(clip(pick(colours, sources)), size)

    @cached_property
    def _cloth(self) -> Mesh:
        return Figure().meshes()[CLOTH]

    @cached_property
    def _baking(self) -> tuple[Tensor, Tensor, Tensor]:
        """The taps of the panels' texels, seen flat from above, and which each texel copies."""
        layout, side = self._cloth.texture, self.size[0]
        assert isinstance(layout, UVTexture)
        flat = Mesh(functional.pad(layout.uvs, (0, 1)), layout.uv_faces, layout)
        lens = np.array([[side, 0, -0.5], [0, side, -0.5], [0, 0, 1]])
        view = View.pinhole(lens, np.diag([1, -1, -1]), [0, 1, 1], side)
        seen = Scene([flat], antialias=1, cache_mb=0).rasterise(view).parts[0]
        fragment = torch.full((side * side,), -1)
        fragment[seen.pixel.long()] = torch.arange(len(seen.pixel))
        taps = self.texture(self.init(torch.Generator())).taps(self._cloth.faces, seen.spots)
        return *taps, fragment[nearest_marked(fragment.view(side, side) >= 0)]
