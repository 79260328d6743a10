"""A cleaner as a MAITE augmentation. MAITE's protocols are structural, so it is not imported."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from patchwash.clean.cleaner import Cleaner
from patchwash.errors import PatchwashError
from patchwash.images import as_float, white_level

Targets = TypeVar("Targets")
Metadata = TypeVar("Metadata")
_DTYPES = ("uint8", "uint16", "float16", "bfloat16", "float32", "float64")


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
        if getattr(images, "ndim", None) == 4:  # the model behind may count on a stacked batch
            return self._cleaned(images), targets, metadata
        return [self._cleaned(_one_image(image)) for image in images], targets, metadata

    @torch.no_grad()
    def _cleaned(self, images: Any) -> Any:
        copy = images.detach().clone() if isinstance(images, Tensor) else np.array(images)
        if str(copy.dtype).removeprefix("torch.") not in _DTYPES:
            raise PatchwashError(f"images must be uint8, uint16 or float, not {copy.dtype}")
        pixels = torch.as_tensor(copy)  # shares the copy's memory
        device = next(self.cleaner.parameters(), pixels).device
        cleaned = self.cleaner(as_float(pixels.to(device)))
        if not pixels.is_floating_point():
            cleaned.mul_(white_level(pixels.dtype)).round_()
        pixels.copy_(cleaned)
        return copy


def _one_image(image: Any) -> Any:
    if len(shape := tuple(np.shape(image))) != 3:
        raise PatchwashError(f"each image of a MAITE batch must be C x H x W, not {shape}")
    return image
