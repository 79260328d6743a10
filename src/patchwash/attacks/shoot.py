"""Fixed scenes with the built-in figure, in which any garment can be shown."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchwash.images import round_to_8_bits
from patchwash.scene.backdrops import Backdrops
from patchwash.scene.figure import Figure
from patchwash.scene.studio import PLACE_DRAWS, Studio, shots
from patchwash.threats.conditions import Conditions
from patchwash.threats.on_figure import dressed

_CHUNK = 8


class Shot(NamedTuple):
    image: Tensor  #: 3 x H x W in 8 bits
    mask: Tensor  #: 1 x H x W: the garments, or their print
    box: Tensor  #: the figure's true box


class Shoot:
    """Its views are azimuths x distances x repeats, flat. All distances share their scenes."""

    def __init__(
        self,
        studio: Studio,
        azimuths: Tensor,
        distances: Tensor,
        repeats: int,
        size: tuple[int, int],
        conditions: Conditions,
        generator: torch.Generator,
    ) -> None:
        self.studio, self.size, self.conditions = studio, size, conditions
        self.grid, scenes = (len(azimuths), len(distances), repeats), len(azimuths) * repeats
        turn, step, repeat = torch.cartesian_prod(*map(torch.arange, self.grid)).unbind(1)
        scene = turn * repeats + repeat
        self._behind = torch.randperm(scenes, generator=generator).add(0.5).div(scenes)[scene]
        places = torch.rand(scenes, PLACE_DRAWS, generator=generator)[scene]
        self._draws = torch.rand(conditions.draws, scenes, generator=generator).T[scene]
        self._shots = shots(scene % len(studio.figures), azimuths[turn], distances[step], places)

    def __len__(self) -> int:
        return len(self._shots)

    def describe(self, view: int) -> tuple[Figure, float, float]:
        """The figure, the azimuth and the distance."""
        figure, azimuth, _, distance = self._shots[view, :4].tolist()
        return self.studio.figures[int(figure)], azimuth, distance

    def take(
        self,
        textures: Sequence[Tensor],
        backdrops: Backdrops,
        views: Sequence[int] | None = None,
        ink: Tensor | None = None,
    ) -> Iterator[tuple[Shot, ...]]:
        """Each view in all the textures. Visibility is worked out once for them."""
        device = textures[0].device
        for rows in torch.tensor(range(len(self)) if views is None else views).split(_CHUNK):
            photos = backdrops.pick(self._behind[rows].tolist(), device)
            seen, draws = self.studio.rasterise(self._shots[rows], self.size), self._draws[rows]
            taken = []
            for cloth in textures:
                shown = dressed(seen, cloth[None], photos, self.conditions, draws.to(device), ink)
                assert shown.truth is not None
                images, boxes = round_to_8_bits(shown.images), shown.truth[:, 0, :4]
                taken.append(map(Shot, images, shown.mask, boxes))
            yield from zip(*taken, strict=True)
