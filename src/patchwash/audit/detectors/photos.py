"""The audited photos, with the objects of one class."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from patchwash.data.boxed import BoxedImages, Objects, load_boxed
from patchwash.errors import PatchwashError
from patchwash.images import as_float, check_images, round_to_8_bits
from patchwash.models.detectors.detector import Detector
from patchwash.models.detectors.wrapped_detector import extent, with_short_side

Images = Tensor | Sequence[Tensor]
DetectorData = str | os.PathLike[str] | BoxedImages | Images | tuple[Images, Sequence[Tensor]]

LARGEST = 1080  #: photos with a longer short side are shrunk


@dataclass(frozen=True)
class Photo:
    name: str
    image: Tensor  #: 3 x H x W, on the CPU
    truth: Objects

    @property
    def wearers(self) -> Tensor:
        return self.truth.boxes[~self.truth.crowd]


@dataclass(frozen=True)
class Photos:
    """Read one at a time."""

    images: Images
    names: list[str]
    labels: list[Objects] | None
    largest: int

    def image(self, index: int) -> Tensor:
        return self._shrunk(self.images[index])

    def read(self, index: int, own_labels: Callable[[Tensor], Objects]) -> Photo:
        given = self.images[index]
        image = self._shrunk(given)
        if self.labels is None:
            return Photo(self.names[index], image, own_labels(image))
        truth, scale = (
            self.labels[index],
            extent(image[None]) / torch.tensor(given.shape[:0:-1] * 2),
        )
        return Photo(self.names[index], image, replace(truth, boxes=truth.boxes * scale))

    def _shrunk(self, image: Tensor) -> Tensor:
        batch = as_float(image.detach()).float().cpu().expand(1, 3, -1, -1)
        if min(batch.shape[2:]) > self.largest:
            batch = with_short_side(batch, self.largest)
        return round_to_8_bits(batch[0])


def load_photos(data: DetectorData, detector: Detector, label: int) -> Photos:
    largest = max(LARGEST, getattr(detector, "size", None) or 0)
    if isinstance(data, str | os.PathLike):
        data = load_boxed(Path(data))
    if isinstance(data, BoxedImages):
        names = [path.name for path in data.paths]
        if not data.labelled:
            return Photos(data.images, names, None, largest)
        labels = [_only(each, label) for each in data.objects(detector.class_names)]
        return Photos(data.images, names, labels, largest)
    images, boxes = _in_memory(data)
    names = [f"image {index}" for index in range(len(images))]
    given = None if boxes is None else [_objects(each, label) for each in boxes]
    return Photos(images, names, given, largest)


def check_two(count: int) -> None:
    if count < 2:
        raise PatchwashError(
            f"an audit needs at least 2 photos, not {count}: some to score, others to train on"
        )


def _in_memory(data: object) -> tuple[Images, list[Tensor] | None]:
    boxes = None
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[1], Tensor):
        data, boxes = data[0], list(data[1])
    if not isinstance(data, Tensor | Sequence) or not len(data):
        raise PatchwashError("data must be a folder, images, or (images, a list of their boxes)")
    for image in data:
        check_images(image[None] if isinstance(image, Tensor) else image)
    if boxes is not None and (
        len(boxes) != len(data)
        or not all(isinstance(each, Tensor) and each.shape[1:] == (4,) for each in boxes)
        or not all((each[:, 2:] > each[:, :2]).all() for each in boxes)
    ):
        raise PatchwashError(f"boxes must be {len(data)} tensors of M x 4, as x1, y1, x2, y2")
    return data, boxes


def _objects(boxes: Tensor, label: int) -> Objects:
    labels = torch.full((len(boxes),), label)
    return Objects(boxes.detach().float().cpu(), labels, torch.zeros_like(labels, dtype=torch.bool))


def _only(objects: Objects, label: int) -> Objects:
    own = objects.labels == label
    return Objects(objects.boxes[own], objects.labels[own], objects.crowd[own])
