"""Meshes that stand still, and the views of them that have been worked out."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from patchwash.errors import PatchwashError, check_at_least
from patchwash.scene.mesh import Mesh
from patchwash.scene.shading import Rendering, shade
from patchwash.scene.view import FIELD_OF_VIEW, View
from patchwash.scene.visibility import Geometry, Visibility, find_visibility

_MARGIN = 1.05
_ENTRY_BYTES = 4096  # of Python's objects, so that empty views are bounded too


class Scene:
    """Meshes whose shape is fixed from here on. Their textures may change.

    Args:
        meshes: all on one device.
        antialias: samples along each side of a pixel; 1 gives hard edges.
        cache_mb: the most to keep of recent views' visibility; 0 keeps none.
    """

    def __init__(self, meshes: Sequence[Mesh], antialias: int = 2, cache_mb: float = 256) -> None:
        check_at_least(1, meshes=len(meshes), antialias=antialias)
        check_at_least(0, cache_mb=cache_mb)
        self.meshes = tuple(meshes)
        self._geometry, self._antialias = Geometry.of(self.meshes), antialias
        self._cache: OrderedDict[View, Visibility] = OrderedDict()
        self._free_bytes = cache_mb * 2**20
        vertices = self._geometry.vertices
        centre = (vertices.amin(1) + vertices.amax(1)) / 2
        self.centre: list[float] = centre.tolist()
        self.radius = float((vertices - centre[:, None]).square().sum(0).max().sqrt())
        if not 0 < self.radius < math.inf:
            raise PatchwashError(f"the meshes cannot be drawn: their radius is {self.radius}")

    def orbit(
        self,
        azimuth: float = 0.0,
        elevation: float = 0.0,
        distance: float | None = None,
        size: int | Sequence[int] = 416,
        field_of_view: float = FIELD_OF_VIEW,
        shift: tuple[float, float] = (0.0, 0.0),
    ) -> View:
        """`View.orbit` around the centre, by default from where all fits at every angle."""
        if distance is None:
            sine = math.sin(math.radians(field_of_view) / 2)
            distance = _MARGIN * self.radius / max(sine, 1e-6)
        return View.orbit(azimuth, elevation, distance, size, self.centre, field_of_view, shift)

    def rasterise(self, view: View) -> Visibility:
        """What the view sees, for `shade`."""
        if view in self._cache:
            self._cache.move_to_end(view)
            return self._cache[view]
        with torch.inference_mode(False):  # or a later backward pass could not use it
            seen = self._cache[view] = find_visibility(self._geometry, view, self._antialias)
        self._free_bytes -= seen.nbytes + _ENTRY_BYTES
        while self._free_bytes < 0 and self._cache:
            self._free_bytes += self._cache.popitem(last=False)[1].nbytes + _ENTRY_BYTES
        return seen

    def render(self, views: View | Sequence[View], **look: Any) -> Rendering:
        """Rasterise, then `shade` with these keywords."""
        batch = [views] if isinstance(views, View) else views
        return shade([self.rasterise(view) for view in batch], **look)
