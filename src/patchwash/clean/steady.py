"""Masks that hold steady from one video frame to the next."""

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.clean.boxes import masked_boxes
from patchwash.images import as_float, choose

_GAIN, _MOST = 4, 13  # life won by each frame in which a pixel is found, and its cap
_STILL_COST, _MOVED_COST = 1, 5  # life lost by each frame in which it is not
_MOVED = 0.08  # the mean change in a neighbourhood that counts as movement
_NEIGHBOURHOOD = 8


class SteadyMask:
    """Masks at once, and lets go slowly: after 12 frames at most, or 2 where the picture moved.

    The hold grows with the number of sightings, so that one false alarm is soon over.
    """

    def __init__(self) -> None:
        self._life: Tensor | None = None
        self._as_found = torch.empty(0)

    def __call__(self, frame: Tensor, mask: Tensor) -> Tensor:
        if mask.dtype != torch.bool:  # a soft mask follows single pixels, and cannot be held
            return mask
        if self._life is None or (frame.shape, frame.dtype) != self._layout():
            if not mask.view(torch.uint8).amax():
                self._life = None
                return mask
            self._life, self._as_found = torch.zeros_like(mask, dtype=torch.int8), frame.clone()
        held = torch.zeros_like(mask)
        for rows, columns in masked_boxes(mask | self._life.bool()):
            box = (..., rows, columns)
            found, life = mask[box], self._life[box]
            cost = torch.where(_moved(frame[box], self._as_found[box]), _MOVED_COST, _STILL_COST)
            life.copy_(torch.where(found, life + _GAIN, life - cost).clamp(0, _MOST))
            held[box] = life.bool()
            fresh = found | ~held[box]
            self._as_found[box] = choose(fresh, frame[box], self._as_found[box])
        if not held.view(torch.uint8).amax():
            self._life = None
        return held

    def _layout(self) -> tuple[torch.Size, torch.dtype]:
        return self._as_found.shape, self._as_found.dtype


def _moved(now: Tensor, before: Tensor) -> Tensor:
    change = (as_float(now) - as_float(before)).abs_().mean(1, True)
    change = functional.avg_pool2d(change, _NEIGHBOURHOOD, ceil_mode=True)
    change = functional.interpolate(change, scale_factor=_NEIGHBOURHOOD)
    return change[:, :, : now.shape[2], : now.shape[3]] > _MOVED
