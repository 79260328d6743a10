"""Find the region that an answer hangs on, and answer without it if it is distrusted."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from patchwash.clean.fillers import Filler
from patchwash.clean.resurface import resurface
from patchwash.guard.activity import watched
from patchwash.guard.suspicion import dissent, distrust, suspicion
from patchwash.guard.windows import Windows
from patchwash.images import pass_size
from patchwash.models.quick.search import Forward

_SAME, _ADJOINING = 0.25, 0.75  # between two centres, in window sides
_NUDGE = 3 / 16
_NUDGES = ((0, 0), (-1, -1), (-1, 1), (1, -1), (1, 1))
_PER_DISSENT, _PER_REMAINDER = 2.0, 30.0


class Look(NamedTuple):
    """One pass. The maps are N x 1 x grid, and 1 is an image's average."""

    logits: Tensor
    activity: Tensor  #: over all layers
    heat: Tensor  #: over the earlier half. Honest objects stand out in the later half
    has_layers: bool


class Finding(NamedTuple):
    logits: Tensor
    distrust: Tensor
    region: Tensor


@dataclass(frozen=True)
class Inquest:
    forward: Forward
    filler: Filler
    windows: Windows

    def __call__(self, images: Tensor) -> Finding:
        """Three passes for every image, and five more for one that is distrusted."""
        if len(images) > (size := pass_size(images)):
            return Finding(*map(torch.cat, zip(*map(self, images.split(size)), strict=True)))
        logits, weight, centres = self._suspect(images)
        region = torch.zeros_like(images[:, :1], dtype=torch.bool)
        if (rows := weight > 0).any():
            without, region[rows] = self._cover(images[rows], logits[rows], centres[rows])
            logits = logits.index_put((rows,), logits[rows].lerp(without, weight[rows, None]))
        return Finding(logits, weight, region)

    def look(self, images: Tensor) -> Look:
        logits, layers = watched(self.forward, images, self.windows.grid)
        if not (count := layers.shape[1]):
            even = logits.new_ones(len(images), 1, *self.windows.grid)
            return Look(logits, even, even, False)
        means = torch.stack([layers.mean(1), layers[:, : max(1, count // 2)].mean(1)], 1)
        activity, heat = self.windows.smoothed(means).split(1, 1)
        return Look(logits, activity, heat, True)

    def filled(self, images: Tensor, mask: Tensor) -> Tensor:
        out = images.clone()
        resurface(images, mask, self.filler, out)
        return out

    def _suspect(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The plain logits, and the distrust and centre of the worse of two windows."""
        windows, plain = self.windows, self.look(images)
        first = windows.peaks(self._evidence(images, plain))
        first_mask, first_heat = windows.masks(first), windows.read(plain.heat, first)
        masked = self.filled(images, first_mask)
        without_first = self.look(masked)

        evidence = self._evidence(masked, without_first)
        second = windows.peaks(evidence.masked_fill(windows.near(first, _SAME), -torch.inf))
        # A patch may draw the first window to its rim, so what adjoins that is masked with it.
        adjoins = (second - first).abs().amax(1) < _ADJOINING * windows.side
        second_mask = windows.masks(second) | (first_mask & adjoins[:, None, None, None])
        without_second = self.forward(self.filled(images, second_mask))
        second_heat = windows.read(plain.heat, second)
        second = ((first + second) / 2).where(adjoins[:, None], second)

        of_first = suspicion(first_heat, plain.logits, without_first.logits)
        of_second = suspicion(second_heat, plain.logits, without_second)
        centres = second.where((of_second > of_first)[:, None], first)
        return plain.logits, distrust(of_first.maximum(of_second)), centres

    def _cover(self, images: Tensor, logits: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of nudged windows, weighted to those that leave least, and the best window."""
        around = self.windows.near(centres, _ADJOINING)
        nudged = centres + centres.new_tensor(_NUDGES)[:, None] * _NUDGE * self.windows.side
        looks = [self.look(self.filled(images, self.windows.masks(each))) for each in nudged]
        without = torch.stack([look.logits for look in looks])
        remainder = torch.stack([(look.activity * around).amax((1, 2, 3)) for look in looks])
        merit = _PER_DISSENT * dissent(logits, without) - _PER_REMAINDER * remainder.log()
        best = nudged[merit.argmax(0), torch.arange(len(images))]
        return (merit.softmax(0)[..., None] * without).sum(0), self.windows.masks(best)

    @torch.no_grad()
    def _evidence(self, images: Tensor, look: Look) -> Tensor:
        """The activity or, if the model hides it, how far grey windows move the logits."""
        if look.has_layers:
            return look.activity
        total, covering = torch.zeros_like(look.activity), torch.zeros_like(look.activity)
        for centre in self.windows.tiling(images.device).split(1):
            grey = images.masked_fill(self.windows.masks(centre), 0.5)
            inside = self.windows.near(centre, 0.5)
            total += (self.forward(grey) - look.logits).std(1)[:, None, None, None] * inside
            covering += inside
        return self.windows.smoothed(total / covering.clamp_min(1))
