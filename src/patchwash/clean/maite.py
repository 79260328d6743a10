"""A cleaner as a MAITE augmentation. MAITE's protocols are structural, so it is not imported."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from patchwash.clean.cleaner import Cleaner
from patchwash.errors import PatchwashError
from patchwash.images import as_float, white_level
from patchwash.models.hardware import device_of

Targets = TypeVar("Targets")
Metadata = TypeVar("Metadata")
_DTYPES = ("uint8", "uint16", "float16", "bfloat16", "float32", "float64")
_PIXELS_PER_PASS = 2_000_000


class CleanerAugmentation:
    """Cleans the images of a MAITE batch. Targets and metadata pass through untouched.

    Args:
        cleaner: it runs on the device that it is on.
        name: the augmentation's id in MAITE; by default "patchwash-" and the cleaner's method.
    """

    def __init__(self, cleaner: Cleaner, *, name: str | None = None) -> None:
        if not isinstance(cleaner, Cleaner):
            raise PatchwashError(f"the cleaner must be a Cleaner, not {type(cleaner).__name__}")
        self.cleaner = cleaner
        self.metadata: Any = {"id": name or f"patchwash-{cleaner.method}"}

    def __call__(
        self, batch: tuple[Sequence[Any], Targets, Metadata], /
    ) -> tuple[Sequence[Any], Targets, Metadata]:
        images, targets, metadata = batch
        # The model behind may count on a stacked batch.
        is_stacked = getattr(images, "ndim", None) == 4
        copies = _copy(images) if is_stacked else [_copy(image) for image in images]
        for alike in _passes(torch.as_tensor(copy) for copy in copies):  # these share its memory
            self._clean_in_place(alike)
        return copies, targets, metadata

    @torch.no_grad()
    def _clean_in_place(self, images: list[Tensor]) -> None:
        pixels = torch.stack(images)
        cleaned = self.cleaner(as_float(pixels.to(device_of(self.cleaner))))
        if not pixels.is_floating_point():
            cleaned.mul_(white_level(pixels.dtype)).round_()
        for image, result in zip(images, cleaned, strict=True):
            image.copy_(result)


def _copy(images: Any) -> Any:
    copy = images.detach().clone() if isinstance(images, Tensor) else np.array(images)
    if str(copy.dtype).removeprefix("torch.") not in _DTYPES:
        raise PatchwashError(f"images must be uint8, uint16 or float, not {copy.dtype}")
    return copy


def _passes(images: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Images that stack: small ones are many times slower alone, and large ones need the memory."""
    kinds = defaultdict(list)
    for image in images:
        kinds[image.shape, image.dtype, image.device].append(image)
    for (shape, _, _), alike in kinds.items():
        if len(shape) != 3:
            raise PatchwashError(f"each MAITE image must be C x H x W, not {tuple(shape)}")
        count = 1 + _PIXELS_PER_PASS // max(1, shape[1] * shape[2])
        yield from (alike[start : start + count] for start in range(0, len(alike), count))
