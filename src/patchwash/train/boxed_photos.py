"""Labelled photos for a detector to learn from, joined from several folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from patchwash.data.boxed import BoxedImages, Objects, load_boxed
from patchwash.data.digest import digest
from patchwash.errors import PatchwashError
from patchwash.train.photos import Photos

OTHER, UNSURE = -1, -2  # labels: an object of no wanted class; a crowd, or too little of an object
_NUMBERED = [f"class {number}" for number in range(10_000)]


@dataclass(frozen=True)
class Scene:
    picture: Image.Image
    boxes: np.ndarray  #: M x 4, xyxy
    labels: np.ndarray


class BoxedPhotos:
    """Photos shrunk to at most `short_side`. Without `classes`, those that the labels name."""

    def __init__(self, folders: Sequence[Path], classes: Sequence[str], short_side: int) -> None:
        sources = [load_boxed(folder) for folder in folders]
        self.class_names = list(dict.fromkeys(classes or _named_classes(sources)))
        self.pictures = Photos([path for each in sources for path in each.paths], short_side)
        self.boxes: list[np.ndarray] = []
        self.labels: list[np.ndarray] = []
        for source in sources:
            columns = source.images, source.objects(self.class_names), _all_objects(source)
            for image, wanted, everything in zip(*columns, strict=True):
                boxes, labels = _with_others(wanted, everything)
                width, height = self.pictures[len(self.boxes)].size
                self.boxes.append(boxes * ([width / image.shape[2], height / image.shape[1]] * 2))
                self.labels.append(labels)
        present = set(np.concatenate(self.labels))
        for label, name in enumerate(self.class_names):
            if label not in present:
                raise PatchwashError(f"the labels have no box of the class {name!r}")
        self.fingerprint = digest(
            self.pictures.survey(), [each.tolist() for each in (*self.boxes, *self.labels)]
        )

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Scene:
        return Scene(self.pictures[index], self.boxes[index], self.labels[index])


def _all_objects(source: BoxedImages) -> list[Objects]:
    return source.objects(source.class_names or _NUMBERED)


def _named_classes(sources: list[BoxedImages]) -> list[str]:
    names: dict[str, str] = {}
    for source in sources:
        labels = torch.cat([objects.labels for objects in _all_objects(source)])
        if source.class_names:
            for label in labels.unique().tolist():
                names.setdefault(source.class_names[label].casefold(), source.class_names[label])
    if not names:
        raise PatchwashError("the labels name no classes: give them in order, as in --class person")
    return list(names.values())


def _with_others(wanted: Objects, everything: Objects) -> tuple[np.ndarray, np.ndarray]:
    known = (everything.boxes[:, None] == wanted.boxes).all(2).any(1)
    others = everything.boxes[~known & ~everything.crowd]
    labels = [*wanted.labels.masked_fill(wanted.crowd, UNSURE).tolist(), *[OTHER] * len(others)]
    return torch.cat([wanted.boxes, others]).numpy(), np.array(labels, int)
