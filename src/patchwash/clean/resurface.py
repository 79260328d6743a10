"""The paper's formula, (1 - mask) * image + mask * fill, at a cost that follows the mask's size."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.clean.boxes import masked_boxes
from patchwash.clean.fillers import Filler
from patchwash.images import as_float, choose, white_level


def resurface(images: Tensor, mask: Tensor, filler: Filler, out: Tensor) -> None:
    """Write the masked parts of the result into `out`, which may be `images` itself."""
    height, width = images.shape[2:]
    step = max(1, round(math.sqrt(height * width) / filler.working_side))
    rows, columns = (slice(min(step // 2, side - 1), None, step) for side in (height, width))
    coarse = filler(as_float(images[:, :, rows, columns]), mask[:, :, rows, columns].bool())
    if step > 1:
        coarse = pad_cells(coarse)
    for rows, columns in masked_boxes(mask):
        box = (..., rows, columns)
        fill = enlarge(coarse, rows, columns, step) if step > 1 else coarse[box]
        if mask.dtype == torch.bool:
            out[box] = choose(mask[box], _like(fill, images), images[box])
        else:
            blend = torch.lerp(as_float(images[box]), fill, mask[box].to(fill.dtype))
            out[box] = _like(blend, images)


def pad_cells(cells: Tensor) -> Tensor:
    return functional.pad(cells, (1, 2, 1, 2), mode="replicate")


def enlarge(padded: Tensor, rows: slice, columns: slice, step: int) -> Tensor:
    """One box of a picture enlarged `step` times, from its `pad_cells`."""
    y, x = (slice(span.start // step, (span.stop - 1) // step + 3) for span in (rows, columns))
    large = functional.interpolate(padded[:, :, y, x], scale_factor=step, mode="bilinear")
    for dim, span in ((2, rows), (3, columns)):
        large = large.narrow(dim, step + span.start % step, span.stop - span.start)
    return large


def _like(values: Tensor, images: Tensor) -> Tensor:
    if not images.is_floating_point():
        values = (values * white_level(images.dtype)).round_()
    return values.to(images.dtype)
