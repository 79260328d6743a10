"""The outputs of YOLO heads as candidates, in the pixels of the network's input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from patchwash.errors import PatchwashError
from patchwash.images import as_float
from patchwash.models.detectors import log_odds
from patchwash.models.detectors.detector import Candidates

GRIDS = ("v2", "v3", "v5")
DECODED = ("v5-decoded", "v8")
_MOST_GROWTH = 10.0  # exp() of an attacked network's output must stay finite


def decode_grids(
    output: Any, layout: str, anchors: Sequence[Tensor], classes: int, shape: Sequence[int]
) -> Candidates:
    """Raw maps, one for each A x 2 tensor of `anchors`, from an input of `shape`."""
    maps = [output] if isinstance(output, Tensor) else list(output)
    if len(maps) != len(anchors) or not all(isinstance(each, Tensor) for each in maps):
        raise PatchwashError(f"the network must return {len(anchors)} maps, as it has anchors for")
    boxes, logits = [], []
    for raw, priors in zip(maps, anchors, strict=True):
        cells = _cells(as_float(raw), len(priors), 5 + classes, shape)
        boxes.append(_boxes(cells, layout, priors.to(cells), shape).flatten(1, 3))
        logits.append(cells[..., 4:].flatten(1, 3))
    objects, named = torch.cat(logits, 1).split([1, classes], 2)
    named = log_odds.of_softmax(named) if layout == "v2" else named
    return _with_objectness(torch.cat(boxes, 1), objects, named)


def _cells(raw: Tensor, count: int, depth: int, shape: Sequence[int]) -> Tensor:
    """N x A x h x w x (5 + classes)."""
    if raw.ndim == 5 and (raw.shape[1], raw.shape[4]) == (count, depth):
        return raw
    if raw.ndim not in (3, 4) or raw.shape[1] != count * depth:
        raise PatchwashError(
            f"a map of shape {tuple(raw.shape)} does not fit {count} anchors and {depth - 5} "
            f"classes, which need {count * depth} channels"
        )
    if raw.ndim == 3:
        raw = raw.unflatten(2, (round((raw.shape[2] * shape[0] / shape[1]) ** 0.5), -1))
    return raw.unflatten(1, (count, depth)).permute(0, 1, 3, 4, 2)


def _boxes(cells: Tensor, layout: str, anchors: Tensor, shape: Sequence[int]) -> Tensor:
    rows, columns = cells.shape[2:4]
    stride = cells.new_tensor([shape[1] / columns, shape[0] / rows])
    steps = (torch.arange(count, device=cells.device) for count in (columns, rows))
    corners = torch.stack(torch.meshgrid(*steps, indexing="xy"), 2)
    offsets, growth = cells[..., :2].sigmoid(), cells[..., 2:4]
    if layout == "v5":
        offsets, growth = 2 * offsets - 0.5, (2 * growth.sigmoid()).square()
    else:
        growth = growth.clamp_max(_MOST_GROWTH).exp()
    anchors = anchors * stride if layout == "v2" else anchors
    return torch.cat([(corners + offsets) * stride, growth * anchors[:, None, None]], 4)


def read_decoded(output: Any, layout: str, classes: int) -> Candidates:
    """Centres, sizes and probabilities: N x K x (5 + classes), or v8's N x (4 + classes) x K."""
    output = output[0] if isinstance(output, list | tuple) else output
    axis, depth = (1, 4 + classes) if layout == "v8" else (2, 5 + classes)
    if not isinstance(output, Tensor) or output.ndim != 3 or output.shape[axis] != depth:
        wanted = f"N x {depth} x K" if layout == "v8" else f"N x K x {depth}"
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise PatchwashError(f"layout {layout} with {classes} classes is {wanted}, not {found}")
    rows = as_float(output).movedim(axis, 2)
    chances = rows[..., 4:]
    if chances.amin() < 0 or chances.amax() > 1:
        raise PatchwashError(f"layout {layout} holds probabilities, but the scores leave [0, 1]")
    logits = chances.clamp(1e-30, 1 - 1e-7).logit()
    if layout == "v8":
        return Candidates(corners_of(rows[..., :4]), logits.amax(2), logits, logits)
    return _with_objectness(rows[..., :4], logits[..., :1], logits[..., 1:])


def corners_of(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "cxcywh", "xyxy")


def _with_objectness(boxes: Tensor, objects: Tensor, named: Tensor) -> Candidates:
    scores = log_odds.of_product(objects, named)
    return Candidates(corners_of(boxes), objects[..., 0], named, scores)
