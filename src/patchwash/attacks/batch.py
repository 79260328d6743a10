"""Images with their labels, checked once."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from patchwash.data.labelled import LabelledImages
from patchwash.errors import PatchwashError
from patchwash.images import PIXELS_PER_THREAD, check_images

Classes = int | list[int] | Tensor


@dataclass(frozen=True)
class Batch:
    images: Tensor
    labels: Tensor
    targets: Tensor | None = None

    @classmethod
    @torch.inference_mode(False)  # tensors made in that mode cannot take part in a gradient
    def checked(cls, images: Tensor, labels: Classes, target: Classes | None) -> "Batch":
        check_images(images)
        if not len(images):
            raise PatchwashError("there are no images to attack")
        targets = None if target is None else _as_classes("target", target, images)
        images = images.clone() if images.is_inference() else images.detach()
        return cls(images, _as_classes("labels", labels, images), targets)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> "Batch":
        targets = None if self.targets is None else self.targets[rows]
        return Batch(self.images[rows], self.labels[rows], targets)

    def rows(self) -> Tensor:
        return torch.arange(len(self), device=self.images.device)

    def spans(self, size: int) -> list[slice]:
        return [slice(first, first + size) for first in range(0, len(self), size)]

    def check_classes(self, count: int) -> None:
        for name, classes in (("labels", self.labels), ("target", self.targets)):
            if classes is not None and not 0 <= classes.min() <= classes.max() < count:
                stray = classes.min() if classes.min() < 0 else classes.max()
                raise PatchwashError(f"{name}: the model has classes 0..{count - 1}, not {stray}")


def read_batch(
    data: LabelledImages, positions: Iterable[int], device: torch.device, target: int | None = None
) -> Batch:
    images, labels = zip(*(data[int(position)] for position in positions), strict=True)
    stacked = torch.stack(images).to(device)
    targets = None if target is None else _as_classes("target", target, stacked)
    return Batch(stacked, torch.tensor(labels, device=device), targets)


def chunk_size(image: Tensor, least: int) -> int:
    """How many such images to read from a data set at once: small ones would idle the model.

    Each chunk gets a seed of its own, so this is the same on every device.
    """
    return max(least, PIXELS_PER_THREAD // image[0].numel())


def _as_classes(name: str, values: Classes, images: Tensor) -> Tensor:
    if isinstance(values, int) and values.bit_length() > 63:
        raise PatchwashError(f"{name}: no model has a class {values}")
    classes = torch.as_tensor(values, device=images.device)
    if classes.is_floating_point() or classes.shape not in ((), (len(images),)):
        raise PatchwashError(
            f"{name} must be whole class numbers, one for each of the {len(images)} images, "
            f"not {classes.dtype} of shape {tuple(classes.shape)}"
        )
    return classes.long().expand(len(images)).clone()
