"""From the classes of box labels to a detector's own."""

import re
import warnings
from collections import Counter
from contextlib import suppress

from patchwash.data.class_labels import find_class
from patchwash.data.objects import BoxListing
from patchwash.errors import PatchwashError

_PLACEHOLDER = re.compile(r"(?i)n/a|_*background_*|no[ _-]object|")
_COCO_GAPS = {0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
# Darknet and some checkpoints call four of COCO's classes by their Pascal VOC names.
_VOC_NAMES = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_OTHER_NAME = _VOC_NAMES | {coco: voc for voc, coco in _VOC_NAMES.items()}


def real_classes(class_names: list[str]) -> list[int]:
    """The labels that a detector was trained on: not the background, nor gaps in COCO's ids."""
    # DETR names some of the gaps, such as "street sign", though COCO labels none of them.
    coco_ids = class_names[1:2] + class_names[90:91] == ["person", "toothbrush"]
    return [
        label
        for label, name in enumerate(class_names)
        if not _PLACEHOLDER.fullmatch(name) and not (coco_ids and label in _COCO_GAPS)
    ]


def translate_classes(listing: BoxListing, class_names: list[str]) -> dict[int, int]:
    """The detector's label for each of the listing's that it has."""
    used = [label for label, _ in Counter(n for row in listing.labels for n in row).most_common()]
    real = real_classes(class_names)
    known = [class_names[label] for label in real]
    if listing.class_names is None:
        found = _by_number(listing, used, known)
    else:
        found = _by_name(listing, {label: listing.class_names[label] for label in used}, known)
    return {label: real[index] for label, index in found.items()}


def _by_number(listing: BoxListing, used: list[int], known: list[str]) -> dict[int, int]:
    found = {number: number for number in used if number < len(known)}
    # People are class 0 of COCO and of most other sets. No other class has a customary number.
    people_only = len(known) == 1 and _find("person", known) is not None
    if len(found) < len(used) and not (people_only and found):
        raise PatchwashError(
            f"{listing.source} has class {max(used)}, but the detector's classes "
            f"({_some(known)}) count from 0 to {len(known) - 1}: "
            "name the labels' classes in a classes.txt there, one a line"
        )
    return found


def _by_name(listing: BoxListing, used: dict[int, str], known: list[str]) -> dict[int, int]:
    found = {label: i for label, name in used.items() if (i := _find(name, known)) is not None}
    lacking = [name for label, name in used.items() if label not in found]
    spare = [name for index, name in enumerate(known) if index not in found.values()]
    advice = "where they mean the same, rename the class in the labels as the detector has it"
    if lacking and not found:
        raise PatchwashError(
            f"the detector has none of the classes in {listing.source} ({_some(lacking)}), "
            f"only {_some(known)}: {advice}"
        )
    if lacking and spare:
        warnings.warn(
            f"boxes of {_some(lacking)} in {listing.source} are left out, because the detector "
            f"lacks these classes. It has {_some(spare)}: {advice}",
            stacklevel=4,
        )
    return found


def _find(name: str, known: list[str]) -> int | None:
    if name in known:
        return known.index(name)
    if re.search(r"[^\W\d_eE]", name):  # `find_class` would take a number for an index
        for spelling in filter(None, (name, _OTHER_NAME.get(name.casefold()))):
            with suppress(PatchwashError):
                return find_class(spelling, known)
    return None


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more
