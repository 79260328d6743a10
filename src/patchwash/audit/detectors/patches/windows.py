"""Training pictures that show objects as large as whole photos do."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_area, clip_boxes_to_image

from patchwash.attacks.batch import Batch
from patchwash.attacks.crops import SMALLEST
from patchwash.audit.detectors.photos import Photo
from patchwash.data.digest import digest
from patchwash.images import as_float
from patchwash.models.resizing import resized
from patchwash.threats.worn import NEIGHBOUR, PADDING, WEARER

_LEAST_ZOOM = 0.85
_REMEMBERED = 128


class Windows:
    """Most of a photo, in the photos' usual shape, so that they stack into a batch.

    A patch holds best at the size it was made for, for the detector and for the cleaner alike.
    """

    def __init__(self, read: Callable[[int], Photo], indices: Iterable[int], most: int) -> None:
        self.names: list[str] = []
        self._boxes: dict[int, Tensor] = {}
        self._anchors: list[tuple[int, int]] = []
        self.key, shapes = "", []
        for index in indices:
            photo = read(index)
            long = (photo.wearers[:, 2:] - photo.wearers[:, :2]).amax(1) >= SMALLEST
            if long.any():
                self.names.append(photo.name)
                self._boxes[index] = photo.wearers
                self._anchors += [(index, number) for number in long.nonzero()[:, 0].tolist()]
                self.key = digest(self.key, photo.image, photo.wearers)
                shapes.append(photo.image.shape[1:])
            if len(shapes) == most:
                break
        self._shape = torch.tensor(shapes).median(0).values.tolist() if shapes else []
        self._pixels = lru_cache(_REMEMBERED)(
            lambda index: (read(index).image * 255).round().byte()
        )

    def sample(self, count: int, generator: torch.Generator, device: torch.device) -> Batch:
        """Each window holds one randomly chosen wearer. Half of them are mirrored."""
        draws = torch.rand(count, 5, generator=generator).tolist()
        images, truths = zip(*(self._window(*each) for each in draws), strict=True)
        truth = pad_sequence(list(truths), batch_first=True, padding_value=PADDING)
        return Batch(torch.stack(images).to(device), truth.to(device))

    def _window(
        self, pick: float, zoom: float, x: float, y: float, mirror: float
    ) -> tuple[Tensor, Tensor]:
        index, number = self._anchors[int(pick * len(self._anchors))]
        pixels, boxes = self._pixels(index), self._boxes[index].roll(-number, 0)
        height, width = self._shape
        whole, shown = torch.tensor(pixels.shape[:0:-1]), torch.tensor([width, height])
        sides = (shown * (whole / shown).min() * (1 - zoom * (1 - _LEAST_ZOOM))).int().clamp_min(1)
        corner = boxes[0, :2].lerp(boxes[0, 2:] - sides, torch.tensor([x, y]))
        corner = corner.clamp_min(0).minimum(whole - sides).int()
        (left, top), (right, bottom) = corner.tolist(), (corner + sides).tolist()
        image = resized(as_float(pixels[:, top:bottom, left:right]), (height, width)).clamp(0, 1)
        moved = (boxes - corner.repeat(2)) * (shown / sides).repeat(2)
        seen = clip_boxes_to_image(moved, (height, width))
        truth = functional.pad(seen, (0, 1), value=NEIGHBOUR)
        truth[0, 4] = WEARER
        if mirror < 0.5:
            image, truth[:, [0, 2]] = image.flip(2), width - truth[:, [2, 0]]
        return image, truth[box_area(seen) > 0]
