"""A pattern printed on the built-in figure's garments, and seen over photos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError
from patchwash.images import round_to_8_bits
from patchwash.scene.shading import shade
from patchwash.scene.studio import CLOTH, LIGHT_DRAWS, Studio, lights
from patchwash.scene.textures import UVTexture, colours_at
from patchwash.scene.visibility import Visibility
from patchwash.threats.conditions import Conditions
from patchwash.threats.layouts import Layout
from patchwash.threats.pattern import Pattern
from patchwash.threats.threat import Attacked, generators_from
from patchwash.threats.worn import WEARER, Worn

DROPOUT_CELLS = 32  #: along the texture, so that each is 5 cm wide


@dataclass(frozen=True)
class OnFigure(Worn):
    """The images are backgrounds, and the truth given with them is the studio's shots.

    `dropout` is the share of the cloth that shows the plain clothes instead, anew in each scene.
    """

    layout: Layout
    studio: Studio
    conditions: Conditions
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.dropout < 1:
            raise PatchwashError(f"dropout must lie in [0, 1), not {self.dropout}")

    @property
    def draw_size(self) -> int:  # type: ignore[override]
        return Pattern.DRAWS + 1 + self.conditions.draws

    def texture(self, parameters: Tensor) -> Tensor:
        """What is exported: 3 x side x side, in 8 bits, from one row of parameters."""
        piece = self.pattern.picture(parameters, self.pattern.size)
        ink = self.layout.ink(self.pattern.outline(parameters))
        return round_to_8_bits(self.layout.textures(piece[None], ink)[0])

    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        pieces = self.pieces(parameters, draws if self.pattern.expandable else draws[:1])
        ink = self.layout.ink(self.pattern.outline(parameters[0]))[None]
        if self.dropout:
            ink = ink * self._kept(draws[:, Pattern.DRAWS]).to(ink)
        seen = self.studio.rasterise(truth, images.shape[2:])
        textures, own = self.layout.textures(pieces, ink), draws[:, Pattern.DRAWS + 1 :]
        return dressed(seen, textures, images, self.conditions, own, ink.detach())

    def _kept(self, seeds: Tensor) -> Tensor:
        generators = generators_from(seeds)
        cells = [torch.rand(1, DROPOUT_CELLS, DROPOUT_CELLS, generator=each) for each in generators]
        return functional.interpolate(torch.stack(cells), self.layout.side) >= self.dropout


def dressed(
    seen: Sequence[Visibility],
    textures: Tensor,
    backgrounds: Tensor,
    conditions: Conditions,
    draws: Tensor,
    ink: Tensor | None = None,
) -> Attacked:
    """N views of the figure in 1 or N textures, with its true box and the mask of the `ink`."""
    folds = conditions.folds(draws)
    worn = map(_worn, seen, conditions.printed(textures, draws), folds)
    lamps = lights(draws[:, :LIGHT_DRAWS])
    shown = shade(seen, [{CLOTH: each} for each in worn], lamps, backgrounds)
    truth = functional.pad(shown.boxes, (0, 1), value=WEARER)[:, None]
    mask = shown.masks[:, CLOTH, None]
    if ink is not None and ink.min() < 1:
        mask = _inked(seen, ink, folds)
    return Attacked(conditions.photographed(shown.images, draws), mask, truth)


def _worn(seen: Visibility, image: Tensor, offsets: Tensor | None) -> UVTexture:
    layout = seen.meshes[CLOTH].texture
    assert isinstance(layout, UVTexture)
    return replace(layout, image=image, offsets=offsets)


def _inked(seen: Sequence[Visibility], ink: Tensor, folds: Sequence[Tensor | None]) -> Tensor:
    """N x 1 x H x W: how much of each pixel shows the print."""
    masks = ink.new_zeros(len(seen), 1, *seen[0].view.size)
    inks = ink.expand(len(seen), 3, -1, -1)
    for mask, view, image, offsets in zip(masks, seen, inks, folds, strict=True):
        if part := view.parts.get(CLOTH):
            texture = _worn(view, image, offsets)
            shares = colours_at([(texture, view.taps(CLOTH, texture))])[0][0] * part.coverage
            mask.view(-1).scatter_add_(0, part.pixel.long(), shares)
    return masks
