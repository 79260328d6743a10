"""Where on the figure's garments a pattern is printed: all over, or as a logo."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.scene.figure import Figure
from patchwash.scene.panels import fill_gaps, panel_mask, panels, plain_texture, side_metres
from patchwash.scene.studio import CLOTH, Names, listed
from patchwash.scene.textures import UVTexture
from patchwash.threats.expandable import repeated
from patchwash.threats.patches import make_outline
from patchwash.threats.pattern import Size

LEAST_SIDE, MOST_SIDE = 16, 4096  #: texels of the garments' texture
_FACING = 0.75  # of a logo's largest apparent area

#: Whether a point (x, y) of the square from -1 to 1, with y up, is inside.
SHAPES = {
    "square": lambda x, y: x.abs() <= 1,
    "round": lambda x, y: x.hypot(y) <= 1,
    "ring": lambda x, y: (x.hypot(y) - 0.75).abs() <= 0.25,
    "cross": lambda x, y: x.abs().minimum(y.abs()) <= 0.4,
    "star": lambda x, y: x.hypot(y) <= 0.5 + 0.5 * (x.atan2(y) * 5 / torch.pi % 2 - 1).abs(),
    "heart": lambda x, y: x.hypot(1.26 * (y + 0.2) - 0.7 * x.abs().sqrt()) <= 1,
    "h": lambda x, y: (x.abs() >= 0.4) | (y.abs() <= 0.3),
}


class Layout(ABC):
    """Lays pieces of size `piece` into a texture of `side` texels, over plain clothes."""

    @torch.inference_mode(False)
    def __init__(self, piece: Size, side: int) -> None:
        if not LEAST_SIDE <= side <= MOST_SIDE:
            raise PatchwashError(
                f"the garments' texture would be {side} texels wide, not {LEAST_SIDE} to "
                f"{MOST_SIDE}: change resolution or tile"
            )
        self.piece, self.side, self.plain = piece, side, plain_texture(side)

    @abstractmethod
    def _spread(self, layers: Tensor) -> Tensor:
        """C x `piece` to C x side x side, with 0 where nothing is printed."""

    def ink(self, outline: Tensor) -> Tensor:
        """1 x side x side: the print's opacity, given that of a piece."""
        return fill_gaps(self._spread(outline[None]))

    def shows_from(self, azimuths: Tensor) -> Tensor:
        """Which of these directions, in degrees, have a good view of the print."""
        return torch.ones_like(azimuths, dtype=torch.bool)

    def textures(self, pieces: Tensor, ink: Tensor) -> Tensor:
        """N x 3 x side x side, from N x 3 x `piece`."""
        printed = fill_gaps(self._spread(pieces.flatten(0, 1))).unflatten(0, (-1, 3))
        return self.plain.to(printed).lerp(printed, ink)


class AllOver(Layout):
    """One piece spans the whole texture or, repeated, `tile` metres of cloth."""

    def __init__(self, piece: Size, tile: float | None = None) -> None:
        if tile is not None and not 0 < tile <= side_metres():
            raise PatchwashError(f"tile must be 0 to {side_metres():.2f} metres, not {tile}")
        super().__init__(piece, round(piece[1] * side_metres() / tile) if tile else piece[1])

    def _spread(self, layers: Tensor) -> Tensor:
        whole = (self.side, self.side)
        return layers if layers.shape[1:] == whole else repeated(layers, whole)


class Logo(Layout):
    """The same shaped piece, `metres` long, at each panel's centre and cut off at its seams."""

    @torch.inference_mode(False)  # its masks take part in gradients
    def __init__(self, shape: str | Tensor, metres: float, places: Names, side: int) -> None:
        check_at_least(LEAST_SIDE, resolution=side)
        texel = side_metres() / side
        if not 2 * texel <= metres <= 1:
            raise PatchwashError(f"logo_size must be {2 * texel:.3f} to 1 metres, not {metres}")
        self._shape = _outline(shape, round(metres / texel))
        super().__init__((self._shape.shape[0], self._shape.shape[1]), side)
        self._places = [
            (panel.centre, panel_mask(side, panel.name, bleed=0))
            for panel in panels(listed(places))
        ]
        if not self._places or not self.ink(torch.ones(self.piece)).any():
            raise PatchwashError("the logo covers no cloth: change its shape, size or places")

    def ink(self, outline: Tensor) -> Tensor:
        return super().ink(outline * self._shape.to(outline))

    def shows_from(self, azimuths: Tensor) -> Tensor:
        cloth, ink = Figure().meshes()[CLOTH], self.ink(torch.ones(self.piece))[0]
        assert isinstance(cloth.texture, UVTexture)
        u, v = (cloth.texture.uvs[cloth.texture.uv_faces].mean(1) * self.side).long().T
        first, second, third = cloth.vertices[cloth.faces].unbind(1)
        normals = (second - first).cross(third - first, 1)[:, [0, 2]] * ink[-1 - v, u, None]
        turns = torch.cat([azimuths, torch.arange(0, 360, 10)]).deg2rad()
        areas = (normals @ torch.stack([turns.sin(), turns.cos()])).clamp_min(0).sum(0)
        return areas[: len(azimuths)] >= _FACING * areas.max()

    def _spread(self, layers: Tensor) -> Tensor:
        (height, width), total = self.piece, layers.new_zeros(len(layers), self.side, self.side)
        for (u, v), inside in self._places:
            left, top = round(u * self.side - width / 2), round((1 - v) * self.side - height / 2)
            margins = (left, self.side - left - width, top, self.side - top - height)
            total = functional.pad(layers, margins).where(inside.to(layers.device), total)
        return total


def _outline(shape: str | Tensor, length: int) -> Tensor:
    if isinstance(shape, Tensor):
        return make_outline(shape.detach() >= 0.5, length)
    check_choice("shape", str(shape).lower(), SHAPES)
    steps = (2 * torch.arange(length) + 1) / length - 1
    return SHAPES[shape.lower()](*torch.meshgrid(steps, -steps, indexing="xy")).float()
