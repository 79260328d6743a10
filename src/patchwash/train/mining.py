"""Look for a locator's false alarms: to train on them, and to set its threshold."""

import random
from collections.abc import Iterator

import torch
from PIL import Image, ImageOps
from torch import Tensor

from patchwash.clean.learned import LearnedLocator, level_evidence
from patchwash.clean.locator_net import CELL, LocatorNet
from patchwash.models.hardware import device_of
from patchwash.train.photos import Photos, to_tensor
from patchwash.train.scenes import Scenes, random_zoom

_HARD_LOGIT = -1.5
_SHORT_SIDES = (224, 320, 720)
_SQUARE_SIDE = 267  # its subject fills the coarser level, as a sticker would


@torch.no_grad()
def mine_hard_negatives(net: LocatorNet, scenes: Scenes, count: int, rng: random.Random) -> None:
    """Scan `count` photos, and note the most suspect place of each that has one."""
    for _ in range(count):
        index = scenes.photos.pick_index(rng)
        photo = scenes.photos[index]
        zoom = min(1, random_zoom(photo, rng))
        # Few distinct sizes keep the convolution library's plans cached.
        size = [max(1, round(side * zoom / 64)) * 64 for side in photo.size]
        view = to_tensor([photo.resize((size[0], size[1]))]).to(device_of(net))
        _, core = level_evidence(net(view).float(), True)
        row, column = divmod(int(core.argmax()), core.shape[3])
        if core.max() > _HARD_LOGIT:
            x, y = column * CELL * photo.width / size[0], row * CELL * photo.height / size[1]
            scenes.hard[index] = (zoom, x, y)
        elif rng.random() < 0.5:  # one easy view does not yet clear a photo
            scenes.hard.pop(index, None)


@torch.no_grad()
def alarm_levels(locator: LearnedLocator, photos: Photos) -> Tensor:
    """The threshold under which each photo, at a few sizes, would raise a false alarm."""
    device = device_of(locator)
    return torch.tensor(
        [
            max(float(core.max()) for _, core in locator.evidence(to_tensor([view]).to(device)))
            for index in range(len(photos))
            for view in _views(photos[index])
        ]
    )


def _views(photo: Image.Image) -> Iterator[Image.Image]:
    for side in sorted({min(side, *photo.size) for side in _SHORT_SIDES}):
        width, height = (round(each * side / min(photo.size)) for each in photo.size)
        yield photo.resize((width, height), Image.Resampling.BILINEAR)
    yield ImageOps.fit(photo, (min(_SQUARE_SIDE, *photo.size),) * 2)
