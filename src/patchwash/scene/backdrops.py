"""What stands behind a rendered object: the user's photos, or drawn clutter."""

import os
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from patchwash.data.boxed import BoxedImages
from patchwash.data.pictures import find_pictures
from patchwash.errors import PatchwashError
from patchwash.images import as_float, check_images, to_picture

Photos = str | os.PathLike[str] | Tensor | Sequence[Tensor] | None

MOST = 256  #: photos in use at once, which bounds memory and the cost of clearing them
_HELD_OUT = 5  # one photo in so many
_CLEARINGS, _TRIES, _MOST_PAINTED = 3, 4, 0.25
_CLUTTER_SIDE, _CLUTTER_SHAPES = 256, 120


class Backdrops:
    """Photos, evenly chosen and cropped to `size`. They are read at once, so bad ones fail early.

    Args:
        part: "train" and "test" share no photo, unless there is only one.
        intruders: finds M x 4 boxes in each of some photos, which are painted out when first shown.
    """

    def __init__(
        self,
        photos: Photos,
        size: tuple[int, int],
        part: str | None = None,
        most: int = MOST,
        intruders: Callable[[Tensor], Sequence[Tensor]] | None = None,
    ) -> None:
        source = _opened(photos)
        numbers = list(range(len(source)))
        if photos is None or (part and len(source) > 1):
            numbers = [n for n in numbers if (n % _HELD_OUT == 1) == (part != "train")]
        count = max(1, min(len(numbers), most, MOST))
        self._pixels = [
            _fitted(source[numbers[n * len(numbers) // count]], size) for n in range(count)
        ]
        self._intruders = intruders
        self._painted: dict[int, float] = {}  # the share of each photo that has been cleared

    def pick(self, draws: Iterable[float], device: torch.device) -> Tensor:
        """N x 3 x H x W, one for each uniform draw."""
        firsts = [int(draw * len(self._pixels)) for draw in draws]
        self._clear(firsts, device)
        numbers = [self._intact(first, device) for first in firsts]
        return as_float(torch.stack([self._pixels[number] for number in numbers]).to(device))

    def _intact(self, first: int, device: torch.device) -> int:
        """This photo or, if much of it is painted out, the best of the next few."""
        numbers = [(first + step) % len(self._pixels) for step in range(_TRIES)]
        for number in numbers:
            self._clear([number], device)
            if self._painted[number] <= _MOST_PAINTED:
                return number
        return min(numbers, key=self._painted.__getitem__)

    def _clear(self, numbers: list[int], device: torch.device) -> None:
        """Those of these photos that are new, together. Hiding one person can reveal another."""
        size = self._pixels[0].shape[1:]
        painted = {number: torch.zeros(size) for number in numbers if number not in self._painted}
        for _ in range(_CLEARINGS):
            if not painted:
                return
            photos = as_float(torch.stack([self._pixels[number] for number in painted]).to(device))
            found = self._intruders(photos) if self._intruders else torch.empty(len(photos), 0, 4)
            for number, boxes in zip(list(painted), found, strict=True):
                if not len(boxes):
                    self._painted[number] = float(painted.pop(number).mean())
                for left, top, right, bottom in boxes.clamp_min(0).int().tolist():
                    box = ..., slice(top, bottom + 1), slice(left, right + 1)
                    inside = self._pixels[number][box]
                    inside[:], painted[number][box] = inside.float().mean((1, 2), True).byte(), 1
        for number in painted:
            self._pixels[number].fill_(128)
            self._painted[number] = 1.0


class _Clutter(Sequence[Tensor]):
    """Overlapping shapes of all sizes in muted colours, which have the statistics of photos."""

    def __len__(self) -> int:
        return _HELD_OUT * MOST

    def __getitem__(self, number: Any) -> Any:
        rng, picture = random.Random(number), Image.new("RGB", (_CLUTTER_SIDE,) * 2, "grey")
        pen, tone = ImageDraw.Draw(picture), [rng.gauss(120, 18) for _ in range(3)]
        for rank in range(_CLUTTER_SHAPES):
            x, y = (rng.uniform(0, _CLUTTER_SIDE) for _ in range(2))
            across, down = (_CLUTTER_SIDE * rng.uniform(0.1, 1) / (1 + rank / 4) for _ in range(2))
            shade = rng.gauss(0, 50)
            colour = tuple(min(255, max(0, round(rng.gauss(each + shade, 18)))) for each in tone)
            draw: Any = rng.choice([pen.rectangle, pen.ellipse])
            draw((x - across, y - down, x + across, y + down), colour)
        return as_float(pil_to_tensor(picture.filter(ImageFilter.BoxBlur(rng.uniform(0.3, 1.5)))))


def _opened(photos: Photos) -> Sequence[Tensor] | Tensor:
    if photos is None:
        return _Clutter()
    if isinstance(photos, str | os.PathLike):
        path = Path(photos).expanduser()
        paths = [path] if path.is_file() else find_pictures(path)
        if not paths:
            raise PatchwashError(f"found no background photos in {photos}")
        return BoxedImages(paths, None).images
    if not len(photos):
        raise PatchwashError("there are no background photos")
    return photos[None] if isinstance(photos, Tensor) and photos.ndim == 3 else photos


def _fitted(photo: Tensor, size: tuple[int, int]) -> Tensor:
    check_images(photo[None] if isinstance(photo, Tensor) else photo)
    return pil_to_tensor(ImageOps.fit(to_picture(photo).convert("RGB"), size[::-1]))
