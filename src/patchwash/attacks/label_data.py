"""Labelled data for a model that answers with class numbers, and so cannot be asked how many."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from patchwash.attacks.oracle import Oracle
from patchwash.data.class_labels import find_class
from patchwash.data.labelled import LabelledImages, list_labelled, preprocess_for, read_listing
from patchwash.data.listing import Listing
from patchwash.errors import PatchwashError
from patchwash.models.chance import check_above_chance
from patchwash.models.fit import load_data_for
from patchwash.models.user_code import class_names_of, preprocess_of


def load_data_for_any(model: nn.Module, path: Path, device: torch.device) -> LabelledImages:
    """As `load_data_for`, which insists on scores."""
    try:
        return load_data_for(model, path)
    except PatchwashError:
        listing, oracle = list_labelled(path), Oracle(model)
        preprocess = preprocess_of(model) or preprocess_for(listing)
        sample = preprocess(listing.read(0))[None].to(device)
        if not _gives_labels(oracle, sample):
            raise
    names = class_names_of(model)
    count = len(names) if names else _class_count(listing)
    images = read_listing(listing, preprocess, names, count)
    with oracle.session(0, device):
        check_above_chance(lambda some: oracle.classes(some.to(device))[0], images, max(2, count))
    return images


def _gives_labels(oracle: Oracle, sample: Tensor) -> bool:
    with suppress(PatchwashError):
        oracle.try_out(sample, "the model fails")
        return oracle.class_count is None
    return False


def _class_count(listing: Listing) -> int:
    with suppress(PatchwashError):  # a label is not a number
        return 1 + max(find_class(label, None) for label in set(listing.labels))
    return len(listing.folders or set(listing.labels))
