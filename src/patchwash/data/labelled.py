"""Labelled images from class folders, labels.csv or IDX files, read one at a time."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from patchwash.data.class_labels import find_class, resolve_labels
from patchwash.data.idx import IdxListing, is_idx, list_idx
from patchwash.data.label_table import list_table
from patchwash.data.listing import Listing
from patchwash.data.pictures import find_pictures, read_rgb
from patchwash.data.preprocess import Preprocess
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SIZE_SAMPLE = 32
_LONGEST_SIDE = 224
_LAYOUTS = "class folders, a folder with labels.csv, or MNIST-style IDX files"


class LabelledImages(Dataset[tuple[Tensor, int]]):
    """Pairs of a C x H x W image and its label. Only names and labels are held."""

    def __init__(
        self,
        names: list[str],
        labels: list[int],
        read: Callable[[int], Tensor],
        read_many: Callable[[Sequence[int]], Tensor] | None = None,
    ) -> None:
        self.names = names
        self.labels = labels
        self._read, self._read_many = read, read_many

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        index = range(len(self))[index]
        return self._read(index), self.labels[index]

    def stack(self, positions: Sequence[int]) -> Tensor:
        """These images as one tensor, in one operation if the source is an array."""
        if self._read_many:
            return self._read_many(positions)
        return torch.stack([self._read(position) for position in positions])

    def first(self, limit: int | None) -> "LabelledImages":
        if limit is not None:
            check_at_least(1, limit=limit)
        return LabelledImages(self.names[:limit], self.labels[:limit], self._read, self._read_many)


def list_labelled(path: Path, training: bool = False) -> Listing:
    """A folder of IDX files means its test split or, for `training`, its training split."""
    path = path.expanduser().absolute()
    if not path.exists():
        raise PatchwashError(f"{path} does not exist: the data should be {_LAYOUTS}")
    if is_idx(path):
        return list_idx([path])
    if path.is_file():
        if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
            raise PatchwashError(f"{path} is not labelled data: give {_LAYOUTS}")
        return list_table(path)
    entries = sorted(p for p in path.iterdir() if not p.name.startswith((".", "__")))
    if tables := [entry for entry in entries if entry.name.lower() == "labels.csv"]:
        return list_table(tables[0])
    # torchvision keeps its IDX files in raw/.
    if idx_files := [*filter(is_idx, [*entries, *path.glob("raw/*")])]:
        return list_idx(idx_files, training)
    return _list_folders(path, entries, training)


def _list_folders(path: Path, entries: list[Path], training: bool) -> Listing:
    folders = sorted(entry.name for entry in entries if entry.is_dir())
    if folders and all(name.lower() in _SPLITS for name in folders):
        fitting = [name for name in folders if name.lower().startswith("train") == training]
        raise PatchwashError(
            f"{path} holds splits ({', '.join(folders)}), not classes: "
            f"name one, such as {path / (fitting or folders)[-1]}"
        )
    files = [(file, name) for name in folders for file in find_pictures(path / name)]
    if not files:
        tables = [entry for entry in entries if entry.suffix.lower() in (".csv", ".tsv")]
        advice = f"if {tables[0].name} has the labels, name that file" if tables else ""
        raise PatchwashError(f"{path} has no labelled pictures: {advice or f'give {_LAYOUTS}'}")
    depth = len(path.parts)
    return Listing(
        names=["/".join(file.parts[depth:]) for file, _ in files],
        labels=[name for _, name in files],
        read=lambda index: read_rgb(files[index][0]),
        where=lambda index: str(path / files[index][1]),
        folders=folders,
    )


def shuffled_order(names: Sequence[str]) -> list[int]:
    """By a hash of the name: the same on every machine, and stable when files are added."""
    keys = [hashlib.sha256(os.fsencode(name)).digest() for name in names]
    return sorted(range(len(names)), key=keys.__getitem__)


def preprocess_for(listing: Listing) -> Preprocess:
    """For a model that states no size: the pictures' own if they agree, or else ImageNet's rule."""
    sample = shuffled_order(listing.names)[:_SIZE_SAMPLE]
    height, width, _ = shape = listing.read(sample[0]).shape
    if all(listing.read(index).shape == shape for index in sample[1:]):
        return Preprocess((height, width), channels=listing.channels)
    warnings.warn(
        "the pictures differ in size and the model states none, so they are resized to 256 and "
        "cropped to 224: give the model an input_size attribute to choose",
        stacklevel=2,
    )
    return Preprocess((224, 224), resize=(256, 256))


def describe_listing(listing: Listing) -> tuple[Preprocess, list[str] | None, int]:
    """The preprocessing, class names and class count of a model made for this data."""
    preprocess = preprocess_for(listing)
    if (excess := max(preprocess.size) / _LONGEST_SIDE) > 1:
        height, width = (max(1, round(side / excess)) for side in preprocess.size)
        preprocess = Preprocess((height, width), channels=preprocess.channels)
    written = sorted({*listing.labels, *(listing.folders or ())}, reverse=True)
    spellings = {re.sub("[-_ ]", "", label.casefold()): label for label in written}
    if len(spellings) < 2:
        raise PatchwashError(f"{listing.where(0)}: every label is {written[0]!r}, so add a class")
    with suppress(PatchwashError):  # a label is not a number
        count = 1 + max(find_class(label, None) for label in written)
        if count <= 2 * len(written):  # sparse numbers, such as years, are names
            return preprocess, None, count
    return preprocess, sorted(spellings.values()), len(spellings)


def read_listing(
    listing: Listing, preprocess: Preprocess, class_names: list[str] | None, class_count: int
) -> LabelledImages:
    labels = resolve_labels(listing, class_names, class_count)
    first_entry: dict[str, int] = {}
    for index, name in enumerate(listing.names):
        earlier = first_entry.setdefault(name, index)
        if labels[earlier] != labels[index]:
            raise PatchwashError(
                f"{listing.where(index)}: {name} has label {listing.labels[index]!r} here but "
                f"{listing.labels[earlier]!r} at {listing.where(earlier)}: remove one"
            )
    order = [i for i in shuffled_order(listing.names) if first_entry[listing.names[i]] == i]
    read_many = None
    if isinstance(listing, IdxListing) and preprocess == preprocess_for(listing):

        def read_many(positions: Sequence[int]) -> Tensor:
            pixels = listing.images[[order[position] for position in positions], None]
            return as_float(torch.from_numpy(pixels))

    return LabelledImages(
        [listing.names[index] for index in order],
        [labels[index] for index in order],
        lambda position: preprocess(listing.read(order[position])),
        read_many,
    )
