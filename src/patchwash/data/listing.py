"""What a labelled source holds, before its labels are matched to a model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Listing:
    names: list[str]  #: a name is listed twice only if its image is
    labels: list[str]  #: as written
    read: Callable[[int], np.ndarray]  #: an entry's pixels, H x W x 3
    where: Callable[[int], str]  #: where an entry's label is written, for messages
    folders: list[str] | None = None  #: the class folders, sorted, empty ones included
    channels: int = 3
