"""What a cleaner found in one picture, in terms that a user can act on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage


class Region(NamedTuple):
    """The box around one connected part of a mask, in pixels; right and bottom are exclusive."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class Finding:
    mask: np.ndarray  #: H x W of uint8: 0 is untouched, 255 is wholly replaced
    regions: list[Region]
    share: float  #: of the pixels that the mask touches


def describe_mask(mask: np.ndarray) -> Finding:
    if not mask.any():
        return Finding(mask, [], 0.0)
    # Equal neighbouring rows and columns are merged first, which shrinks most masks a lot.
    touched = mask > 0
    rows = _run_edges(touched)
    touched = touched[rows[:-1]]
    columns = _run_edges(touched.T)
    labels, _ = ndimage.label(touched[:, columns[:-1]], np.ones((3, 3)))
    regions = [
        Region(columns[x.start], rows[y.start], columns[x.stop], rows[y.stop])
        for y, x in ndimage.find_objects(labels)
    ]
    return Finding(mask, regions, int(np.count_nonzero(mask)) / mask.size)


def _run_edges(rows: np.ndarray) -> list[int]:
    changes = np.flatnonzero((rows[1:] != rows[:-1]).any(1)) + 1
    return [0, *changes.tolist(), len(rows)]
