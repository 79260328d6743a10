"""Where a mask is set, so that work on it can follow its size."""

from collections.abc import Iterator

import torch
from torch import Tensor

_BAND_PIXELS = 250_000


def masked_boxes(mask: Tensor) -> Iterator[tuple[slice, slice]]:
    """Boxes that hold all of the mask, each small enough to stay in the processor's cache."""
    height, width = mask.shape[2:]
    band = max(1, _BAND_PIXELS // width) if mask.is_cpu else height
    for top in range(0, height, band):
        touched = mask[:, 0, top : top + band].bool().contiguous().view(torch.uint8).amax(0)
        rows, columns = (touched.amax(dim).nonzero() for dim in (1, 0))
        if len(rows):
            yield (
                slice(top + int(rows[0]), top + int(rows[-1]) + 1),
                slice(int(columns[0]), int(columns[-1]) + 1),
            )
