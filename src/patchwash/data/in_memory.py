"""Labelled images from a Dataset, or from a pair of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from patchwash.data.labelled import LabelledImages, shuffled_order
from patchwash.errors import PatchwashError
from patchwash.images import as_float, check_images


def from_memory(data: Any, limit: int | None) -> LabelledImages:
    if isinstance(data, LabelledImages):
        return data
    listed = images = None
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple):
        check_images(data[0])
        labels = torch.as_tensor(data[1])
        if labels.shape[:1] != data[0].shape[:1]:
            raise PatchwashError(
                f"there are {len(data[0])} images, but labels of shape {tuple(labels.shape)}"
            )
        if labels.ndim == 1 and not labels.is_floating_point():
            listed = labels.long().tolist()
        images, data = data[0].detach(), TensorDataset(data[0], labels)
    if not hasattr(data, "__getitem__") or not hasattr(data, "__len__") or isinstance(data, Tensor):
        raise PatchwashError(
            "data must be a path, a Dataset of (image, label) with a length, or a pair "
            f"(images, labels), not {type(data).__name__}"
        )
    if not len(data):
        raise PatchwashError("the data holds no images")
    order = shuffled_order([str(index) for index in range(len(data))])[:limit]
    item = _checked_items(data, order[0])
    # Reading every image is slow, and torchvision's data sets list their labels.
    if type(data).__module__.startswith("torchvision.") and hasattr(data, "samples"):
        listed = None if data.target_transform else getattr(data, "targets", None)

    def read_many(positions: Sequence[int]) -> Tensor:
        assert images is not None
        return as_float(images[[order[position] for position in positions]]).cpu()

    return LabelledImages(
        [str(index) for index in order],
        [listed[index] if listed else item(index)[1] for index in order],
        lambda position: item(order[position])[0],
        None if images is None else read_many,
    )


def _checked_items(data: Any, first: int) -> Callable[[int], tuple[Tensor, int]]:
    def read(index: int) -> tuple[Tensor, int]:
        pair = data[index]
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PatchwashError(f"item {index} is {type(pair).__name__}, not (image, label)")
        image, label = pair
        check_images(image[None] if isinstance(image, Tensor) else image)
        number = None if isinstance(label, str | None) else torch.as_tensor(label).double()
        if number is None or number.numel() != 1 or number.frac() != 0:
            shown = " ".join(repr(label).split())[:60]
            raise PatchwashError(f"item {index}: a label must be one class index, not {shown}")
        return as_float(image.detach()).cpu(), int(number)

    shape = read(first)[0].shape

    def read_alike(index: int) -> tuple[Tensor, int]:
        image, label = read(index)
        if image.shape != shape:
            raise PatchwashError(
                f"item {index} is {tuple(image.shape)} but item {first} is {tuple(shape)}: "
                "resize the images to one size"
            )
        return image, label

    return read_alike
