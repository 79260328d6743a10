"""The learned locator: one small network, run on an image pyramid."""

import math
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.clean.boxes import masked_boxes
from patchwash.clean.locator import Locator
from patchwash.clean.locator_net import CELL, REACH, LocatorNet
from patchwash.clean.resurface import enlarge, pad_cells
from patchwash.clean.weights_file import SHIPPED, load_weights
from patchwash.data.stamp import damaged
from patchwash.errors import PatchwashError
from patchwash.images import as_float

KIND = "locator weights"
#: A level with a longer short side gets a halved one, so that large patches are seen whole.
LAST_LEVEL_SIDE = 224
#: The network sees an image up to this short side doubled, or its patches would be too small.
ENLARGED_SIDE = 112
_LOGITS_PER_SENSITIVITY = 10
# In logits. A rim of patch left behind bleeds into the fill, so the finest outline is generous.
_FINE_SLACK, _COARSE_SLACK, _NEAR_SLACK = 1.5, -1.0, 2.0
_CORE_REACH = 2  # in blocks of 4 x 4 cells
_TILE = 2048
_PIXELS_PER_PASS, _PIXELS_IN_CACHE = 500_000, 100_000


class LearnedLocator(Locator):
    """Masks what the network takes for a patch, but only around cores that it is sure of."""

    threshold: Tensor

    def __init__(self, net: LocatorNet, threshold: float) -> None:
        super().__init__()
        self.net = net.for_inference()
        self.register_buffer("threshold", torch.tensor(float(threshold)))

    @classmethod
    def load(cls, path: str | Path | None, sensitivity: float) -> "LearnedLocator":
        if not 0 <= sensitivity <= 1:
            raise PatchwashError(f"sensitivity must lie in [0, 1], not {sensitivity}")
        path = Path(path or SHIPPED / "locator.safetensors")
        net, info = load_weights(LocatorNet, path, KIND)
        threshold = info.get("threshold")
        if not isinstance(threshold, int | float):
            raise damaged(path)
        if not math.isfinite(threshold):
            raise PatchwashError(f"the threshold in {path} is NaN or infinite")
        return cls(net, threshold - (sensitivity - 0.5) * _LOGITS_PER_SENSITIVITY)

    def forward(self, images: Tensor) -> Tensor:
        mask = images.new_zeros((len(images), 1, *images.shape[2:]), dtype=torch.bool)
        count = max(1, _PIXELS_PER_PASS // mask.shape[2:].numel()) if mask.is_cpu else len(mask)
        for part, out in zip(images.detach().split(count), mask.split(count), strict=True):
            levels = list(self.evidence(part))
            if any((core > self.threshold).any() for _, core in levels):
                _draw_positive(self.combine(levels), out)
        return mask

    def score(self, images: Tensor) -> Tensor:
        return to_pixels(self.combine(list(self.evidence(images))), images.shape)

    def evidence(self, images: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each level, finest first: each cell's logit, and its mean over a small core."""
        finest = True
        while True:
            if min(images.shape[2:]) <= ENLARGED_SIDE:
                doubled = functional.interpolate(as_float(images), scale_factor=2, mode="bilinear")
                logits = functional.avg_pool2d(self._logits(doubled), 2, ceil_mode=True)
            else:
                logits = self._logits(images)
            yield level_evidence(logits, finest)
            if min(images.shape[2:]) <= LAST_LEVEL_SIDE:
                return
            images, finest = _halved(images), False

    def combine(self, levels: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The score on the finest level's cells."""
        score = None
        for cells, core in reversed(levels):
            score = self.level_score(cells, core, score)
        assert score is not None
        return score

    def level_score(self, cells: Tensor, core: Tensor, coarser: Tensor | None) -> Tensor:
        """One step of `combine`. The ONNX export traces it, so it must not branch on sizes."""
        nearby = functional.max_pool2d(core, 4, ceil_mode=True)
        nearby = functional.max_pool2d(nearby, 2 * _CORE_REACH + 1, 1, _CORE_REACH)
        here = cells.minimum(_resized(nearby, 4, cells.shape, "nearest") - self.threshold)
        return here if coarser is None else here.maximum(_resized(coarser, 2, here.shape))

    def _logits(self, images: Tensor) -> Tensor:
        for dim in (2, 3):
            side = images.shape[dim]
            if side > _TILE + 2 * REACH:
                parts = []
                for start in range(0, side, _TILE):
                    first, last = max(0, start - REACH), min(side, start + _TILE + REACH)
                    logits = self._logits(images.narrow(dim, first, last - first))
                    skipped = (start - first) // CELL
                    kept = min(_TILE // CELL, logits.shape[dim] - skipped)
                    parts.append(logits.narrow(dim, skipped, kept))
                return torch.cat(parts, dim)
        # Layout and precision change in two steps: in one, PyTorch goes value by value.
        rgb = as_float(images).expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, enabled=False):
            return self.net(rgb.to(self.net.head.weight.dtype)).float()


def level_evidence(logits: Tensor, finest: bool) -> tuple[Tensor, Tensor]:
    wide, near = logits[:, :1].contiguous(), logits[:, 1:]
    cells = (wide + (_FINE_SLACK if finest else _COARSE_SLACK)).minimum(near + _NEAR_SLACK)
    # Coarse levels draw coarse outlines, so they leave small patches to the finer ones.
    radius = 1 if finest else 2
    padded = functional.pad(wide, (radius,) * 4, "replicate")
    shifts = [slice(first, first - 2 * radius or None) for first in range(2 * radius + 1)]
    down = reduce(torch.add, (padded[:, :, shift] for shift in shifts))  # pooling is slower
    return cells, reduce(torch.add, (down[..., shift] for shift in shifts)) / len(shifts) ** 2


def to_pixels(cells: Tensor, shape: torch.Size) -> Tensor:
    return _resized(cells, CELL, shape)


def _resized(values: Tensor, factor: int, shape: torch.Size, mode: str = "bilinear") -> Tensor:
    large = functional.interpolate(values, scale_factor=factor, mode=mode)
    return large[:, :, : shape[2], : shape[3]]


def _halved(images: Tensor) -> Tensor:
    """Means of 2 x 2 pixels, a strip at a time. An odd last row or column counts twice."""
    pixels = _PIXELS_IN_CACHE if images.is_cpu else _PIXELS_PER_PASS
    rows = 2 * max(1, pixels // (2 * images.shape[3]))
    # Joined with the channels last, as the network wants them.
    strips = images.permute(0, 2, 3, 1).split(rows, 1)
    sums = [_pair_sums(_pair_sums(as_float(strip), 1), 2) for strip in strips]
    return (sums[0] if len(sums) == 1 else torch.cat(sums, 1)).div_(4).permute(0, 3, 1, 2)


def _pair_sums(values: Tensor, dim: int) -> Tensor:
    """Several times quicker than pooling, on so few channels."""
    if values.shape[dim] % 2:
        values = torch.cat([values, values.narrow(dim, -1, 1)], dim)
    first, second = values.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return first + second


def _draw_positive(score: Tensor, mask: Tensor) -> None:
    """Set `mask` where the enlarged score is above 0, enlarging only around such cells."""
    padded = pad_cells(score)
    for cells in masked_boxes(score > 0):
        rows, columns = (
            slice(max(0, span.start - 1) * CELL, min(side, (span.stop + 1) * CELL))
            for span, side in zip(cells, mask.shape[2:], strict=True)
        )
        mask[:, :, rows, columns] = enlarge(padded, rows, columns, CELL) > 0
