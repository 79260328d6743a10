"""The true objects in a picture, and how a label file lists them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Objects:
    boxes: Tensor  #: M x 4, as x1, y1, x2, y2 in the pixels of the upright picture
    labels: Tensor  #: M indices into the detector's class names
    crowd: Tensor  #: M booleans: need not be found, and a detection inside is no false alarm

    def of(self, label: int) -> Tensor:
        """The boxes of one class, without its crowds."""
        return self.boxes[(self.labels == label) & ~self.crowd]


@dataclass(frozen=True)
class BoxListing:
    """What a labelled source holds, by picture, before its classes are matched to a detector."""

    source: Path  #: where the labels are, for messages
    paths: list[Path]
    class_names: list[str] | None
    labels: list[list[int]]  #: indices into `class_names`, or bare numbers
    crowd: list[list[bool]]
    boxes: Callable[[int], np.ndarray]  #: as in `Objects`; reads the picture's header
