"""Labelled data, checked against the model that will be judged on it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from patchwash.data.class_labels import explain_range
from patchwash.data.in_memory import from_memory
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
            images = from_memory(data, limit and max(limit, _LEAST_FOR_CHECKS))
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
                return from_memory(data, None)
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
