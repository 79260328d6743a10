"""Photos with their objects' boxes, read one at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.data.box_classes import translate_classes
from patchwash.data.box_layouts import list_boxed
from patchwash.data.objects import BoxListing, Objects
from patchwash.data.pictures import describe_failure, read_image
from patchwash.errors import PatchwashError, check_at_least

__all__ = ["BoxedImages", "Objects", "load_boxed"]


class _Images(Sequence[Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Images(self.paths[index])
        return read_image(self.paths[index])


class BoxedImages:
    """Photos in the order of their paths. Only names and labels are held."""

    def __init__(self, paths: list[Path], listing: BoxListing | None) -> None:
        self.paths = paths
        self.images: Sequence[Tensor] = _Images(paths)  #: upright, 3 x H x W
        self.labelled = listing is not None
        self.class_names = listing.class_names if listing else None
        self._listing = listing

    def __len__(self) -> int:
        return len(self.paths)

    def first(self, limit: int | None) -> "BoxedImages":
        check_at_least(1, limit=limit)
        return BoxedImages(self.paths[:limit], self._listing)

    def objects(self, class_names: Sequence[str]) -> list[Objects]:
        """Each photo's objects of a detector's classes, labelled as it labels them."""
        if self._listing is None:
            raise PatchwashError(
                f"the photos in {self.paths[0].parent} have no labels: add COCO JSON or YOLO text"
            )
        label_of = translate_classes(self._listing, list(class_names))
        return [_objects(self._listing, index, label_of) for index in range(len(self))]


def _objects(listing: BoxListing, index: int, label_of: dict[int, int]) -> Objects:
    boxes = torch.from_numpy(listing.boxes(index)).float()
    labels = torch.tensor([label_of.get(n, -1) for n in listing.labels[index]], dtype=torch.long)
    crowd = torch.tensor(listing.crowd[index], dtype=torch.bool)
    kept = (labels >= 0) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    return Objects(boxes[kept], labels[kept], crowd[kept])


def load_boxed(path: str | Path) -> BoxedImages:
    """A folder of photos with COCO JSON, YOLO text or no labels; or the JSON file itself."""
    try:
        found = list_boxed(Path(path))
    except OSError as error:
        cause = describe_failure(error)
        raise PatchwashError(f"cannot read {error.filename or path}: {cause}") from error
    if isinstance(found, BoxListing):
        return BoxedImages(found.paths, found)
    return BoxedImages(found, None)
