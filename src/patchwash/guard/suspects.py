"""The two regions that an answer is likeliest to hang on, and how far each is distrusted."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from patchwash.clean.fillers import Filler
from patchwash.clean.resurface import resurface
from patchwash.guard.activity import watched
from patchwash.guard.windows import Windows
from patchwash.models.search import Forward

# Either alone makes a suspicion of 1. Chosen with ResNet-18 on photos-train.
_HEAT, _DISSENT = 2.2, 8.0
_RAMP = 0.15  # distrust rises from 0 to 1 within this of a suspicion of 1
_SAME, _ADJOINING = 0.25, 0.75  # between two windows' centres, in sides


class Suspect(NamedTuple):
    mask: Tensor  #: N x 1 x H x W
    logits: Tensor  #: with the mask filled in
    suspicion: Tensor


class Hearing(NamedTuple):
    """All that a guard's answer is made of."""

    logits: Tensor  #: with nothing masked
    activity: Tensor  #: N x layers x grid, smoothed
    suspects: tuple[Suspect, Suspect]

    def worst(self) -> Suspect:
        first, second = self.suspects
        swap = second.suspicion > first.suspicion
        return Suspect(
            second.mask.where(swap[:, None, None, None], first.mask),
            second.logits.where(swap[:, None], first.logits),
            second.suspicion.where(swap, first.suspicion),
        )

    def answer(self) -> Tensor:
        worst = self.worst()
        return self.logits.lerp(worst.logits, distrust(worst.suspicion)[:, None])


def hear(forward: Forward, filler: Filler, images: Tensor, windows: Windows) -> Hearing:
    """Three passes: as it is, without its most active window, and without the next."""
    logits, activity, evidence = _look(forward, images, windows)
    first = windows.peaks(evidence)
    first_mask, first_heat = windows.masks(first), heat(windows.read(activity, first))
    without_first, _, evidence = _look(forward, filled(filler, images, first_mask), windows)

    second = windows.peaks(evidence.masked_fill(windows.near(first, _SAME), -torch.inf))
    second_heat = heat(windows.read(activity, second))
    # A patch may draw the first window to its rim, so what adjoins that is masked along with it.
    adjoins = (second - first).abs().amax(1) < _ADJOINING * windows.side
    second_mask = windows.masks(second) | (first_mask & adjoins[:, None, None, None])
    second_heat = second_heat.maximum(first_heat).where(adjoins, second_heat)
    without_second = forward(filled(filler, images, second_mask))

    suspects = (
        Suspect(first_mask, without_first, suspicion(first_heat, logits, without_first)),
        Suspect(second_mask, without_second, suspicion(second_heat, logits, without_second)),
    )
    return Hearing(logits, activity, suspects)


def heat(activity: Tensor) -> Tensor:
    """The mean over the earlier half of the layers. Honest objects stand out in the later half."""
    if not activity.shape[1]:
        return activity.sum(1) + 1
    return activity[:, : max(1, activity.shape[1] // 2)].mean(1)


def suspicion(heat: Tensor, logits: Tensor, without: Tensor) -> Tensor:
    """It grows with a region's heat, and with how firmly the rest rejects the answer."""
    dissent = without.amax(1) - (logits.softmax(1) * without).sum(1)
    return heat.clamp_min(1).log() / math.log(_HEAT) + dissent / _DISSENT


def distrust(suspicion: Tensor) -> Tensor:
    return ((suspicion - 1 + _RAMP) / (2 * _RAMP)).clamp(0, 1)


def filled(filler: Filler, images: Tensor, mask: Tensor) -> Tensor:
    out = images.clone()
    resurface(images, mask, filler, out)
    return out


def _look(forward: Forward, images: Tensor, windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, the layers' activity, and one map of where to mask."""
    logits, activity = watched(forward, images, windows.grid)
    if not activity.shape[1]:
        return logits, activity, windows.smoothed(_by_occlusion(forward, images, logits, windows))
    activity = windows.smoothed(activity)
    return logits, activity, activity.detach().mean(1, True)


@torch.no_grad()
def _by_occlusion(forward: Forward, images: Tensor, logits: Tensor, windows: Windows) -> Tensor:
    """For a model that hides its layers: how far a grey window over each cell moves the logits."""
    total = logits.new_zeros(len(images), 1, *windows.grid)
    covering = torch.zeros_like(total)
    for centre in windows.tiling(images.device).split(1):
        grey = images.masked_fill(windows.masks(centre), 0.5)
        moved = (forward(grey) - logits).std(1)
        inside = windows.near(centre, 0.5)
        total += moved[:, None, None, None] * inside
        covering += inside
    return total / covering.clamp_min(1)
