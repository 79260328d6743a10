"""Many different patches at once, each pasted as it was made to be."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from patchwash.scene.pose import Pose, paste, with_alpha
from patchwash.train.photos import to_tensor
from patchwash.train.scenes import Scenes

CANVAS = 60  #: the side of the largest patch; smaller ones lie in its middle
_MOST_TURN = 30
_CROP_SIDE = 256


class Stickers(NamedTuple):
    colours: Tensor  #: N x 3 x CANVAS x CANVAS
    sides: Tensor
    turns: Tensor  #: in degrees, either way

    @classmethod
    def of(cls, pictures: Sequence[Image.Image], device: torch.device) -> "Stickers":
        """Square pictures, shrunk to the canvas or with their edges drawn out to it."""
        sides = [min(each.width // 2 * 2, CANVAS) for each in pictures]
        colours = []
        for picture, side in zip(pictures, sides, strict=True):
            fitted = to_tensor([picture.resize((side, side), Image.Resampling.NEAREST)])
            colours.append(functional.pad(fitted, [(CANVAS - side) // 2] * 4, "replicate"))
        widths = torch.tensor(sides, dtype=torch.float32, device=device)
        return cls(torch.cat(colours).to(device), widths, torch.full_like(widths, _MOST_TURN))

    def only(self, rows: Tensor) -> "Stickers":
        return Stickers(*(each[rows] for each in self))

    def pasted_on(self, images: Tensor, bilinear: bool) -> tuple[Tensor, Tensor]:
        """Sticker r on the images r, r + N, ..., and the masks."""
        offsets = (torch.arange(CANVAS, device=images.device) - (CANVAS - 1) / 2).abs()
        outlines = offsets[:, None].maximum(offsets) < self.sides.view(-1, 1, 1, 1) / 2
        views = len(images) // len(self.sides)
        patches = with_alpha(self.colours, outlines.float()).repeat(views, 1, 1, 1)
        draws = torch.rand(len(images), 1, Pose.DRAWS, device=images.device)
        draws[:, 0, 2] = 0.5 + (draws[:, 0, 2] - 0.5) * self.turns.repeat(views) / _MOST_TURN
        pose = Pose(_MOST_TURN, 0.2, bilinear=bilinear)
        return paste(images, patches[:, None], pose, draws)


class Backgrounds:
    """Crops without a patch, kept on the device."""

    def __init__(
        self, scenes: Scenes, count: int, rng: random.Random, device: torch.device
    ) -> None:
        crops = (to_tensor([scenes.background(_CROP_SIDE, rng)]) for _ in range(count))
        self.crops = torch.cat([(255 * crop).round().byte() for crop in crops]).to(device)

    def take(self, count: int, side: int, rng: random.Random) -> Tensor:
        top, left = (rng.randint(0, _CROP_SIDE - side) for _ in range(2))
        rows = torch.randint(len(self.crops), (count,), device=self.crops.device)
        crops = self.crops[:, :, top : top + side, left : left + side][rows] / 255
        return crops.flip(3) if rng.random() < 0.5 else crops
