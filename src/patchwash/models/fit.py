"""Labelled data, checked against the model that will be judged on it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from patchwash.data.class_labels import explain_range
from patchwash.data.labelled import (
    LabelledImages,
    describe_listing,
    list_labelled,
    preprocess_for,
    read_listing,
    shuffled_order,
)
from patchwash.data.listing import Listing
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float, check_images
from patchwash.models.chance import check_above_chance, warn_if_unnormalised
from patchwash.models.classifier import Classifier
from patchwash.models.frozen import frozen
from patchwash.models.hardware import weight_of
from patchwash.models.isolation import isolated
from patchwash.models.logits import NotLogits, checked_logits
from patchwash.models.user_code import class_names_of, preprocess_of

__all__ = ["class_names_of", "load_data_for", "load_training_data"]

Data = str | os.PathLike[str] | Dataset[Any] | tuple[Tensor, Tensor]

_LEAST_FOR_CHECKS = 64


def load_data_for(
    model: nn.Module,
    data: Data,
    limit: int | None = None,
    *,
    check_accuracy: bool = True,
    training: bool = False,
) -> LabelledImages:
    """At most `limit` pairs of image and label, in a fixed shuffled order.

    `data` is a path, a Dataset of (image, label), or a pair (images, labels). Turn
    `check_accuracy` off where the model is expected to fail, as on photos of a printed patch.
    For `training`, a folder of IDX files means its training split.
    """
    if not isinstance(model, nn.Module):
        raise PatchwashError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if limit is not None:
        check_at_least(1, limit=limit)
    with frozen(model), torch.no_grad(), isolated("cannot read the data"):
        if isinstance(data, str | os.PathLike):
            images, class_count = _from_listing(model, list_labelled(Path(data), training))
        else:
            images = _from_memory(data, limit and max(limit, _LEAST_FOR_CHECKS))
            class_count = _count_classes(model, images[0][0])
            _check_labels(images, class_count)

        def predict(batch: Tensor) -> Tensor:
            return _logits(model, batch).argmax(1).cpu()

        if check_accuracy:
            check_above_chance(predict, images, class_count)
            if _is_bare_library_net(model):
                warn_if_unnormalised(predict, images)
    return images.first(limit)


def load_training_data(model: nn.Module, data: Data) -> LabelledImages:
    """For any module, trained or not. Labels are checked against it if it is a classifier."""
    if isinstance(data, LabelledImages) and isinstance(model, nn.Module):
        return data
    try:
        return load_data_for(model, data, check_accuracy=False, training=True)
    except NotLogits:
        with isolated("cannot read the data"):
            if not isinstance(data, str | os.PathLike):
                return _from_memory(data, None)
            listing = list_labelled(Path(data), training=True)
            preprocess, names, count = describe_listing(listing)
            return read_listing(listing, preprocess_of(model) or preprocess, names, count)


def _from_listing(model: nn.Module, listing: Listing) -> tuple[LabelledImages, int]:
    preprocess = preprocess_of(model) or preprocess_for(listing)
    pixels = listing.read(shuffled_order(listing.names)[0])
    try:
        class_count = _count_classes(model, preprocess(pixels))
    except PatchwashError as error:
        # Files do not say whether the model wants grey or colour.
        preprocess = replace(preprocess, channels=1 if preprocess.channels == 3 else 3, border=(0,))
        try:
            class_count = _count_classes(model, preprocess(pixels))
        except PatchwashError:
            raise error from error.__cause__
    return read_listing(listing, preprocess, class_names_of(model), class_count), class_count


def _from_memory(data: Any, limit: int | None) -> LabelledImages:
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


def _check_labels(images: LabelledImages, class_count: int) -> None:
    for name, label in zip(images.names, images.labels, strict=True):
        if not 0 <= label < class_count:
            cause = explain_range(min(images.labels), max(images.labels), class_count)
            raise PatchwashError(f"item {name}: label {label} {cause}")


def _count_classes(model: nn.Module, image: Tensor) -> int:
    # Two images, since a model that squeezes its output loses the batch of one.
    count = _logits(model, torch.stack([image, image])).shape[1]
    names = class_names_of(model)
    if names and len(names) != count:
        raise PatchwashError(f"the model has {count} outputs but {len(names)} class_names")
    return count


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    shape = " x ".join(map(str, images.shape))
    advice = "" if preprocess_of(model) else " (an input_size attribute sets the size for files)"
    with isolated(f"the model fails on images of {shape}{advice}"):
        output = model(images.to(weight_of(model, images), copy=True))  # it may work in place
    logits = checked_logits(output, len(images))
    if logits.isnan().any():
        raise PatchwashError("the model returns NaN on clean images: check its weights and dtype")
    return logits


def _is_bare_library_net(model: nn.Module) -> bool:
    net = model.net if isinstance(model, Classifier) and not model.normalises else model
    return type(net).__module__.startswith(("timm.", "torchvision."))
