"""Unlabelled photos to train on, and random crops of them."""

import math
import random
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchwash.data.digest import digest
from patchwash.data.pictures import find_pictures, read_rgb
from patchwash.errors import PatchwashError

_CACHED_PIXELS = 500_000_000
_RESAMPLERS = (
    Image.Resampling.BOX,
    Image.Resampling.BILINEAR,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
)


def find_photos(folders: Sequence[Path]) -> list[Path]:
    found = [find_pictures(folder) for folder in folders]
    for folder, paths in zip(folders, found, strict=True):
        if not paths:
            raise PatchwashError(f"found no photos in {folder}")
    return [path for paths in found for path in paths]


class Photos:
    """Reads photos when asked, shrunk to at most `short_side`, and remembers what fits."""

    def __init__(self, paths: Sequence[Path], short_side: int) -> None:
        self.paths, self.short_side = paths, short_side
        self._kept: dict[int, Image.Image] = {}
        self._room = _CACHED_PIXELS
        self._chances: list[float] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Image.Image:
        if index in self._kept:
            return self._kept[index]
        photo = self._read(index)
        if self._room > 0:
            self._kept[index] = photo
            self._room -= photo.width * photo.height
        return photo

    def survey(self) -> str:
        """Read every photo, so that a bad one stops a run at once; return their fingerprint."""
        return digest([(path.name, self[index].size) for index, path in enumerate(self.paths)])

    def favour_busy(self) -> None:
        """Pick photos by how many colours they hold: plain ones teach a locator little."""
        small = (np.asarray(self[index].resize((96, 96))) for index in range(len(self)))
        colours = (len(np.unique((each >> 4) @ (256, 16, 1))) for each in small)
        self._chances = list(accumulate(map(float, colours)))

    def pick_index(self, rng: random.Random) -> int:
        return rng.choices(range(len(self)), cum_weights=self._chances)[0]

    def pick(self, rng: random.Random) -> Image.Image:
        return self[self.pick_index(rng)]

    def _read(self, index: int) -> Image.Image:
        pixels = read_rgb(self.paths[index])
        photo = Image.fromarray((pixels >> 8).astype(np.uint8) if pixels.itemsize > 1 else pixels)
        shrink = min(1, self.short_side / min(photo.size))
        return photo.resize((round(photo.width * shrink), round(photo.height * shrink)))


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def random_resampler(rng: random.Random) -> Image.Resampling:
    return rng.choice(_RESAMPLERS)


def random_crop(
    photo: Image.Image,
    side: int,
    rng: random.Random,
    zoom: float = 1.0,
    near: tuple[float, float] | None = None,
) -> Image.Image:
    """A square of the photo enlarged `zoom` times: anywhere, or holding the pixel `near`."""
    span = min(round(side / zoom), *photo.size)
    if near is None:
        left, top = (rng.randint(0, extent - span) for extent in photo.size)
    else:
        left, top = (
            min(max(round(centre - span * rng.uniform(0.2, 0.8)), 0), extent - span)
            for centre, extent in zip(near, photo.size, strict=True)
        )
    crop = photo.crop((left, top, left + span, top + span))
    crop = crop.resize((side, side), random_resampler(rng))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else crop


def subject_of(photo: Image.Image, side: int, rng: random.Random) -> Image.Image:
    """The middle of a photo, where its subject usually is, as a small square."""
    half = min(photo.size) * rng.uniform(0.25, 0.5)
    x, y = photo.width / 2, photo.height / 2
    return photo.resize((side, side), box=(x - half, y - half, x + half, y + half))


def to_tensor(pictures: Sequence[Image.Image]) -> Tensor:
    """Pictures of one size as N x C x H x W in [0, 1], laid out channels-last."""
    pixels = np.stack([np.atleast_3d(np.asarray(picture)) for picture in pictures])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float().div_(255)
