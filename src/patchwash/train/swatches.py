"""Squares of fabric, cut from photos of clothes."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from patchwash.data.digest import digest
from patchwash.images import to_grey
from patchwash.models.nets.cloth_decoder import SIDE
from patchwash.train.photos import Photos, find_photos, to_tensor

_MIDDLE = 0.38  # of the short side: a shirt laid out flat covers that much
_KEPT_SIDE = 40
_COLOUR_WEIGHT = 4.0  # or black-and-white prints, with their strong contrast, crowd out the rest


class Swatches:
    """The middle of each photo, drawn by how much pattern it shows."""

    def __init__(self, folders: Sequence[Path]) -> None:
        photos = Photos(find_photos(folders), round(2 * _KEPT_SIDE / _MIDDLE))
        middles = []
        for index in range(len(photos)):
            photo = photos[index]
            x, y, half = photo.width / 2, photo.height / 2, min(photo.size) * _MIDDLE / 2
            box = x - half, y - half, x + half, y + half
            middles.append(photo.resize((_KEPT_SIDE, _KEPT_SIDE), box=box))
        self.fingerprint = digest([middle.tobytes() for middle in middles])
        self.middles = to_tensor(middles)
        grey = to_grey(self.middles)
        colour = (self.middles - grey).var((2, 3)).sum(1)
        self.chances = grey.var((1, 2, 3)) + _COLOUR_WEIGHT * colour + 1e-6

    def __len__(self) -> int:
        return len(self.middles)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Shifted and mirrored at random, count x 3 x SIDE x SIDE."""
        chosen = torch.multinomial(self.chances, count, replacement=True, generator=generator)
        top, left = torch.randint(_KEPT_SIDE - SIDE + 1, (2, count), generator=generator)
        crops = self.middles.unfold(2, SIDE, 1).unfold(3, SIDE, 1)[chosen, :, top, left]
        mirrored = torch.rand(count, 1, 1, 1, generator=generator) < 0.5
        return crops.flip(3).where(mirrored, crops)
