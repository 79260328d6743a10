"""Metzen et al., "On Detecting Adversarial Perturbations" (2017)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from patchwash.errors import PatchwashError
from patchwash.flag.base import Flag, Seen, Shape
from patchwash.flag.layers import Call, Tap, as_maps, trace, weighted

_WIDTH = 32
_LARGEST_MAP = 56 * 56
_NAMES_SHOWN = 12


class Subnetwork(Flag):
    """A small net on the output of `layer`: by default the first whose map is at most 56 px."""

    kind = "subnetwork"
    mean: Tensor
    deviation: Tensor

    def __init__(self, model: nn.Module, shape: Shape, layer: str | None = None) -> None:
        super().__init__(model, shape)
        call = _choose(trace(model, probe := self.probe()), layer, len(probe))
        self.tap, self.settings = Tap(call.module), {"layer": call.name}
        self.name = f"subnetwork on {call.name} of {self.fingerprint}"  # a checkpoint checks it
        channels = as_maps(self.see(probe).features).shape[1]
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("deviation", torch.ones(channels, 1, 1))
        self.net = nn.Sequential(
            nn.Conv2d(channels, _WIDTH, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(_WIDTH, _WIDTH, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(_WIDTH, _WIDTH, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(_WIDTH, 1),
        )
        self.to(probe.device)

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Only the features' scale, from the first batch. The weights are trained by a loss."""
        maps = as_maps(self.see(next(iter(batches))[0]).features)
        self.mean = maps.mean((0, 2, 3))[:, None, None]
        deviation = maps.std((0, 2, 3), correction=0)[:, None, None]
        self.deviation = deviation + 0.1 * deviation.mean() + 1e-12  # a channel may be dead

    def measure(self, seen: Seen) -> Tensor:
        return self.net((as_maps(seen.features) - self.mean).div_(self.deviation))[:, 0]


def _choose(calls: list[Call], layer: str | None, count: int) -> Call:
    inner = weighted(calls, count)
    if layer is None:
        small = (each for each in inner if as_maps(each.returned).shape[2:].numel() <= _LARGEST_MAP)
        return next(small, inner[-1])
    usable = {
        call.name: call
        for call in calls
        if isinstance(call.returned, Tensor) and call.returned.shape[:1] == (count,)
    }
    if layer not in usable:
        names = sorted(filter(None, usable), key=lambda name: name.count("."))
        raise PatchwashError(
            f"no layer {layer!r} of the model runs and returns a tensor: choose one such as "
            f"{', '.join(names[:_NAMES_SHOWN])}"
        )
    return usable[layer]
