"""Square pictures around single objects, so that an attack spends its pixels on them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import clip_boxes_to_image

from patchwash.attacks.batch import Batch
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float, round_to_8_bits
from patchwash.models.resizing import resized
from patchwash.threats.worn import NEIGHBOUR, PADDING, WEARER

SMALLEST = 32  #: an object under this many pixels long would be a blur in its crop
_FILL, _FILLS = 0.8, (0.65, 0.95)  # the share of the crop's side that the object spans
_REMEMBERED = 1000 * 256**2  # pixels of crops


class Crops:
    """One crop for each object. It is the wearer there, and any others are its neighbours."""

    def __init__(
        self, images: Sequence[Tensor] | Tensor, boxes: Sequence[Tensor], size: int
    ) -> None:
        check_at_least(SMALLEST, size=size)
        if len(boxes) != len(images) or not all(
            isinstance(each, Tensor) and each.ndim == 2 and each.shape[1] == 4 for each in boxes
        ):
            raise PatchwashError(
                f"boxes must be {len(images)} tensors of M x 4, one for each image"
            )
        if not all(each.isfinite().all() for each in boxes):
            raise PatchwashError("boxes hold NaN or infinite numbers")
        self.boxes, self.size = [each.detach().float().cpu() for each in boxes], size
        self.objects = [
            (photo, number)
            for photo, each in enumerate(self.boxes)
            for number in large_enough(each).nonzero()[:, 0].tolist()
        ]
        if not self.objects:
            raise PatchwashError(f"no object of this class is at least {SMALLEST} px long")
        self._photo = lru_cache(1)(
            lambda photo: as_float(images[photo].detach()).cpu().expand(3, -1, -1)
        )
        self._surroundings = lru_cache(_REMEMBERED // size**2)(self._read)

    def __len__(self) -> int:
        return len(self.objects)

    def fixed(self, rows: Iterable[int], device: torch.device) -> Batch:
        """To measure on: each object as near the middle as its photo allows."""
        crops = [self._around(row, _FILL, self.size) for row in rows]
        return _batch([(round_to_8_bits(image), truth) for image, truth in crops], device)

    def sample(self, count: int, generator: torch.Generator, device: torch.device) -> Batch:
        """To train on: random objects at random sizes and places, half of them mirrored."""
        crops = []
        for pick, fill, x, y, mirror in torch.rand(count, 5, generator=generator).tolist():
            pixels, truth = self._surroundings(int(pick * len(self)))
            longest = float((truth[0, 2:4] - truth[0, :2]).max())
            side = min(
                round(longest / (_FILLS[0] + fill * (_FILLS[1] - _FILLS[0]))), len(pixels[0])
            )
            corner = truth[0, :2] - torch.tensor([x, y]) * (side - truth[0, 2:4] + truth[0, :2])
            corner = corner.round().clamp(0, len(pixels[0]) - side)
            image, truth = _cut(as_float(pixels), truth, corner, side, self.size)
            if mirror < 0.5:
                image, truth[:, [0, 2]] = image.flip(2), self.size - truth[:, [2, 0]]
            crops.append((image, truth))
        return _batch(crops, device)

    def _read(self, row: int) -> tuple[Tensor, Tensor]:
        image, truth = self._around(row, _FILLS[0], round(self.size * _FILLS[1] / _FILLS[0]))
        return (image * 255).round().byte(), truth

    def _around(self, row: int, fill: float, size: int) -> tuple[Tensor, Tensor]:
        photo, number = self.objects[row]
        image, boxes = self._photo(photo), self.boxes[photo].roll(-number, 0)
        truth = functional.pad(boxes, (0, 1), value=NEIGHBOUR)
        truth[0, 4] = WEARER
        side = round(float((boxes[0, 2:] - boxes[0, :2]).max()) / fill)
        spare = torch.tensor([image.shape[2], image.shape[1]]) - side
        corner = (boxes[0, :2] + boxes[0, 2:] - side) / 2
        corner = corner.clamp(spare.clamp_max(0), spare.clamp_min(0)).round()
        return _cut(image, truth, corner, side, size)


def large_enough(boxes: Tensor) -> Tensor:
    """Which of M x 4 boxes get a crop."""
    sides = boxes[:, 2:] - boxes[:, :2]
    return (sides >= SMALLEST).any(1) & (sides > 0).all(1)


def _cut(
    image: Tensor, truth: Tensor, corner: Tensor, side: int, size: int
) -> tuple[Tensor, Tensor]:
    """Grey fills whatever lies outside the photo."""
    left, top = corner.int().tolist()
    margins = (-left, left + side - image.shape[2], -top, top + side - image.shape[1])
    crop = resized(functional.pad(image, margins, value=0.5), (size, size)).clamp(0, 1)
    boxes = clip_boxes_to_image((truth[:, :4] - corner.repeat(2)) * (size / side), (size, size))
    return crop, torch.cat([boxes, truth[:, 4:]], 1)[(boxes[:, 2:] > boxes[:, :2]).all(1)]


def _batch(crops: list[tuple[Tensor, Tensor]], device: torch.device) -> Batch:
    images, truths = zip(*crops, strict=True)
    truth = pad_sequence(list(truths), batch_first=True, padding_value=PADDING)
    return Batch(torch.stack(images).to(device), truth.to(device))
