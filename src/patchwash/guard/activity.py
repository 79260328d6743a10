"""Where a model's layers are active, read from the forward pass alone.

A region can outvote the rest of a photo only by driving the layers above it hard.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from patchwash.models.quick.search import Forward

_LEAST_SIDE = 3  # a smaller map locates nothing
_MOST_EXTRA_TOKENS = 8  # class, distillation and register tokens come first
_SPATIAL = (functional.conv2d, functional.adaptive_avg_pool2d)


def watched(forward: Forward, images: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The logits, and N x layers x grid: each layer's squared input over its mean in that image.

    A model that hides its layers, as ONNX and TorchScript do, gives none.
    """
    with _Watcher(len(images)) as watcher:
        logits = forward(images)
    maps = [_on_grid(energy, grid) for energy in watcher.energies]
    return logits, torch.cat([logits.new_zeros(len(images), 0, *grid), *maps], 1)


class _Watcher(TorchFunctionMode):
    """Unlike hooks, a mode leaves the model alone, and other threads that use it."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.energies: list[Tensor] = []
        self.token_grid = (0, 0)  #: of the last convolution, which is a transformer's embedding

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (func is functional.linear or func in _SPATIAL):
            # The first convolution reads pixels, and what a patch looks like must not count.
            if self.token_grid != (0, 0) or func is functional.linear:
                self._note(args[0], 1 if func in _SPATIAL else -1)
            if func is functional.conv2d:
                self.token_grid = result.shape[-2:]
        return result

    def _note(self, features: Tensor, channels: int) -> None:
        if features.ndim not in (3, 4) or len(features) != self.count:
            return
        wide = features.float()
        energy = (wide * wide).sum(channels)
        if energy.ndim == 2:
            energy = self._untangled(energy)
        if min(energy.shape[1:]) >= _LEAST_SIDE:
            self.energies.append(energy[:, None])

    def _untangled(self, tokens: Tensor) -> Tensor:
        count = tokens.shape[1]
        for height, width in (self.token_grid, (math.isqrt(count),) * 2):
            if height and 0 <= count - height * width <= _MOST_EXTRA_TOKENS:
                return tokens[:, -height * width :].unflatten(1, (height, width))
        return tokens[:, None]


def _on_grid(energy: Tensor, grid: tuple[int, int]) -> Tensor:
    energy = energy + 1e-12  # a silent layer is evenly active
    energy = energy / energy.mean((2, 3), True)
    if energy.shape[2] > grid[0]:
        return functional.adaptive_avg_pool2d(energy, grid)
    return functional.interpolate(energy, grid, mode="bilinear")
