"""From labels as people write them to a model's output indices."""

import difflib
import re
import unicodedata
from collections import defaultdict
from decimal import Decimal
from functools import cache, cached_property

from patchwash.data.listing import Listing
from patchwash.errors import PatchwashError

_NUMBER = re.compile(r"[+-]?\d{1,18}(\.\d*|,0{1,2})?([eE]\+\d\d)?")
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_NUMBER_PREFIX = re.compile(r"^\d+[\W_]+")


@cache
def imagenet_classes(class_count: int) -> dict[str, str]:
    """WordNet ids and their synonyms, in order, for the ImageNet of this size, if there is one."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": class_count})
    if subset is None:
        return {}
    info = ImageNetInfo(subset)
    return {name: info.label_name_to_description(name) for name in info.label_names()}


def resolve_labels(listing: Listing, class_names: list[str] | None, class_count: int) -> list[int]:
    written = dict.fromkeys(listing.labels)
    numbers = {label: _as_number(label) for label in written}
    if class_names and all(label in class_names for label in written):
        numbers = dict.fromkeys(written)  # classes may be called "1" to "5"
    classes = _Classes(class_names, class_count)
    found = {
        label: classes.find(label) if number is None else [number]
        for label, number in numbers.items()
    }
    wrong = [label for label, f in found.items() if len(f) != 1 or not 0 <= f[0] < class_count]
    if wrong and not class_names and listing.folders and len(listing.folders) == class_count:
        found = {name: [index] for index, name in enumerate(listing.folders)}
    elif wrong:
        where = listing.where(listing.labels.index(wrong[0]))
        cause = _explain(wrong[0], found, classes, listing.folders)
        raise PatchwashError(f"{where}: label {wrong[0]!r} {cause}")
    return [found[label][0] for label in listing.labels]


def find_class(label: str, class_names: list[str] | None) -> int:
    """One class, as an index or a name. An index is left for the model to check."""
    if (number := _as_number(label)) is not None:
        return number
    if not class_names:
        raise PatchwashError(f"the model does not name its classes: give {label!r} as an index")
    classes = _Classes(class_names, len(class_names))
    found = classes.find(label)
    if len(found) != 1:
        raise PatchwashError(f"{label!r} {_explain(label, {label: found}, classes, None)}")
    return found[0]


def _as_number(label: str) -> int | None:
    if not _NUMBER.fullmatch(label.strip()):
        return None
    number = Decimal(label.replace(",", "."))
    rounded = int(number.as_tuple().exponent) > 0  # as 1.23E+03 is
    return None if rounded or number != int(number) else int(number)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


class _Classes:
    def __init__(self, names: list[str] | None, count: int) -> None:
        self.names = names or []
        self.count = count

    @cached_property
    def imagenet(self) -> dict[str, int]:
        """The output for each WordNet id, unless the model's own names are not ImageNet's."""
        shift = int(self.count == 1001)  # TensorFlow's models begin with "background"
        classes = imagenet_classes(self.count - shift)
        pairs = zip(self.names[shift:], classes.values(), strict=False)
        alike = sum(_plain(own.split(",")[0]) in _plain(known) for own, known in pairs)
        if alike < len(self.names) / 2:
            return {}
        return {name: index + shift for index, name in enumerate(classes)}

    @cached_property
    def spellings(self) -> list[dict[str, set[int]]]:
        """From strict to loose: ImageNet's "cardigan" is a garment and its "Cardigan" a dog."""
        known = imagenet_classes(len(self.imagenet))
        named = [*enumerate(self.names), *((self.imagenet[k], v) for k, v in known.items())]
        tiers: list[dict[str, set[int]]] = [defaultdict(set) for _ in range(4)]
        for index, name in named:
            synonyms = name.split(",")
            keys = [name], synonyms[:1], map(_plain, [name, synonyms[0]]), map(_plain, synonyms)
            for tier, each in zip(tiers, keys, strict=True):
                for key in each:
                    tier[key].add(index)
        return tiers

    def find(self, label: str) -> list[int]:
        """Every output that the label could mean."""
        if self.names.count(label) == 1:
            return [self.names.index(label)]
        names = [label, _NUMBER_PREFIX.sub("", label)]
        if match := _WORDNET_ID.match(label.lower()):
            if match[0] in self.imagenet:
                return [self.imagenet[match[0]]]
            names += [match[0], *imagenet_classes(1000).get(match[0], match[0]).split(", ")]
        for name in names:
            keys = name, name, _plain(name), _plain(name)
            for tier, key in zip(self.spellings, keys, strict=True):
                if key in tier:
                    return sorted(tier[key])
        return []


def _explain(
    label: str, found: dict[str, list[int]], classes: _Classes, folders: list[str] | None
) -> str:
    if len(found[label]) > 1:
        return f"could be class {' or '.join(map(str, found[label]))}: write the index instead"
    if found[label]:
        numbers = [index for each in found.values() for index in each]
        return explain_range(min(numbers), max(numbers), classes.count)
    if not classes.names:
        advice = f"use indices 0..{classes.count - 1}, or give the model a class_names attribute"
        if folders:
            advice += f" (sorted order needs {classes.count} folders, and there are {len(folders)})"
        return f"is not an index, and the model does not name its classes: {advice}"
    first_names = [name.split(",")[0] for name in classes.names]
    if close := difflib.get_close_matches(label, first_names, 1, 0.75):
        return f"is not one of the model's classes: did you mean {close[0]!r}?"
    return (
        f"is not one of the model's {classes.count} classes ({', '.join(first_names[:3])}, ...): "
        "the model may be for another data set"
    )


def explain_range(low: int, high: int, class_count: int) -> str:
    if low < 0:
        cause = "a negative label often marks an unlabelled image, so leave those out"
    elif low >= 1 and high == class_count:
        cause = "the labels seem to count from 1, so subtract 1"
    else:
        cause = "the model may be for another data set"
    return f"does not fit a model with classes 0..{class_count - 1}: {cause}"
