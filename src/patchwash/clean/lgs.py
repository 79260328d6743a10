"""LGS's soft mask: Naseer, Khan and Porikli, "Local Gradients Smoothing" (2019)."""

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.clean.locator import Locator
from patchwash.clean.windows import spread_windows, window_sums
from patchwash.images import as_float, in_passes, to_grey

WINDOW = 15
STRIDE = 10
THRESHOLD = 0.1
STRENGTH = 2.3
_STRIP_PIXELS = 200_000


class LGSLocator(Locator):
    """Dims steep pixels, in those windows where the normalised gradient is high on average."""

    def forward(self, images: Tensor) -> Tensor:
        return in_passes(_soft_mask, images)

    def score(self, images: Tensor) -> Tensor:
        excess = (_window_means(_normalised_gradient(images)) - THRESHOLD) / THRESHOLD
        return spread_windows(excess, images.shape, WINDOW, STRIDE)


def _soft_mask(images: Tensor) -> Tensor:
    gradient = _normalised_gradient(images)
    busy = _window_means(gradient.detach()) > THRESHOLD
    kept = spread_windows(busy, images.shape, WINDOW, STRIDE)
    return torch.where(kept, gradient, 0).mul_(STRENGTH).clamp_(max=1)


def _normalised_gradient(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    rows = max(16, _STRIP_PIXELS // width)
    magnitude = as_float(images[:, :1, :1, :1]).new_empty(count, 1, height, width)
    for top in range(0, height, rows):
        grey = to_grey(as_float(images[:, :, top : top + rows + 1]))
        grey = functional.pad(grey, (0, 1, 0, 1), mode="replicate")
        here = grey[:, :, :-1, :-1]
        squared = (grey[:, :, :-1, 1:] - here).square() + (grey[:, :, 1:, :-1] - here).square()
        # The clamp keeps the root's derivative finite on flat pixels.
        magnitude[:, :, top : top + rows] = squared[:, :, :rows].clamp_min(1e-30).sqrt()
    low, high = magnitude.amin((2, 3), True), magnitude.amax((2, 3), True)
    return (magnitude - low).div_((high - low).clamp_min(1e-12))


def _window_means(gradient: Tensor) -> Tensor:
    for dim in (2, 3):
        window = min(WINDOW, gradient.shape[dim])
        gradient = window_sums(gradient, dim, window, STRIDE) / window
    return gradient
