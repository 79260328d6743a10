"""The TVR paper's trained filler, slimmed: five stride-2 convolutions and a mirrored decoder."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.clean.boxes import masked_boxes
from patchwash.clean.fillers import Filler, pyramid_fill
from patchwash.clean.weights_file import SHIPPED, load_weights

KIND = "inpainter weights"
_WIDTHS = (32, 64, 96, 128, 128)
_STRIDE = 2 ** len(_WIDTHS)
_PIXELS_PER_CALL = 128 * 128  # cost a CPU about as much as another call of the last layers


class GeneratorFiller(Filler):
    """Corrects the pyramid fill. With skip connections, that lets a small net learn on a CPU."""

    working_side = 224

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            nn.Conv2d(fine, coarse, 4, 2, 1) for fine, coarse in pairwise((4, *_WIDTHS))
        )
        self.decoder = nn.ModuleList(
            nn.ConvTranspose2d(coarse, fine, 4, 2, 1) for coarse, fine in pairwise(_WIDTHS[::-1])
        )
        self.to_pixels = nn.Conv2d(_WIDTHS[0], 3 * 4, 3, padding=1)

    def forward(self, images: Tensor, holes: Tensor) -> Tensor:
        rough = pyramid_fill(images, holes)
        filled = rough.clone()
        if boxes := list(masked_boxes(holes)):
            rows, columns = map(_within_reach, zip(*boxes, strict=True))
            near = (..., rows, columns)
            self._paint(rough[near], holes[near], filled[near])
        return filled

    def _paint(self, rough: Tensor, holes: Tensor, filled: Tensor) -> None:
        features, skips = self._coarse(rough, holes)
        # The last layers hold half of the work and see only 16 px, so they run around the holes.
        for some, rows, columns in _boxes(holes):
            y, x = (
                slice(max(0, span.start // 8 - 2), span.stop // 8 + 3) for span in (rows, columns)
            )
            parts = (
                each[some, :, zoom * y.start : zoom * y.stop, zoom * x.start : zoom * x.stop]
                for each, zoom in zip((features, *skips), (1, 2, 4), strict=True)
            )
            detail = self._fine(*parts)[
                :, :, rows.start - 8 * y.start :, columns.start - 8 * x.start :
            ]
            box = (some, ..., rows, columns)
            filled[box] = _with_detail(rough[box], detail, holes[box])

    def correct(self, rough: Tensor, holes: Tensor) -> Tensor:
        """The same on the whole picture, without branches, for the ONNX export to trace."""
        features, skips = self._coarse(rough, holes)
        return _with_detail(rough, self._fine(features, *skips), holes)

    def _coarse(self, rough: Tensor, holes: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The decoder's features at an eighth of the size, and the two skips still to come."""
        height, width = rough.shape[2:]
        features = torch.cat([rough.expand(-1, 3, -1, -1) * 4 - 2, holes.to(rough.dtype)], 1)
        features = functional.pad(
            features, (0, -width % _STRIDE, 0, -height % _STRIDE), "replicate"
        )
        features = features.to(self.to_pixels.weight.dtype, memory_format=torch.channels_last)
        skips = []
        for layer in self.encoder:
            features = functional.leaky_relu_(layer(features), 0.2)
            skips.append(features)
        return self._decode(0, features, skips[3:1:-1]), skips[1::-1]

    def _fine(self, features: Tensor, *skips: Tensor) -> Tensor:
        return functional.pixel_shuffle(self.to_pixels(self._decode(2, features, skips)), 2)

    def _decode(self, first: int, features: Tensor, skips: Sequence[Tensor]) -> Tensor:
        for number, skip in enumerate(skips, first):
            features = functional.leaky_relu_(self.decoder[number](features).add_(skip), 0.2)
        return features

    @classmethod
    def load(cls, path: str | Path | None) -> "GeneratorFiller":
        filler, _ = load_weights(cls, Path(path or SHIPPED / "inpainter.safetensors"), KIND)
        return filler.requires_grad_(False)


def _boxes(holes: Tensor) -> list[tuple[slice, slice, slice]]:
    """Images, rows and columns: all images in one box, unless their holes lie far apart."""
    shared = [(slice(None), *box) for box in masked_boxes(holes)]
    if len(holes) == 1 or not holes.is_cpu:
        return shared
    area = sum(holes[0, 0, rows, columns].numel() for _, rows, columns in shared)
    if area - holes.count_nonzero() / len(holes) <= _PIXELS_PER_CALL * torch.get_num_threads():
        return shared
    images = (slice(number, number + 1) for number in range(len(holes)))
    return [(one, *box) for one in images for box in masked_boxes(holes[one])]


def _within_reach(spans: Sequence[slice]) -> slice:
    """All that the fill of these rows or columns depends on: two of the deepest cells around."""
    first, last = min(span.start for span in spans), max(span.stop - 1 for span in spans)
    return slice(max(0, first // _STRIDE - 2) * _STRIDE, (last // _STRIDE + 3) * _STRIDE)


def _with_detail(rough: Tensor, detail: Tensor, holes: Tensor) -> Tensor:
    detail = detail[:, :, : rough.shape[2], : rough.shape[3]]
    if rough.shape[1] == 1:
        detail = detail.mean(1, True)
    return torch.where(holes, (rough + detail / 4).clamp(0, 1), rough)
