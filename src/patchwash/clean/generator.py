"""The TVR paper's trained filler, slimmed: five stride-2 convolutions and a mirrored decoder."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.clean.fillers import Filler, pyramid_fill
from patchwash.clean.weights_file import SHIPPED, load_weights

KIND = "inpainter weights"
_WIDTHS = (32, 64, 96, 128, 128)
_STRIDE = 2 ** len(_WIDTHS)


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
        return self.correct(pyramid_fill(images, holes), holes)

    def correct(self, rough: Tensor, holes: Tensor) -> Tensor:
        channels, height, width = rough.shape[1:]
        features = torch.cat([rough.expand(-1, 3, -1, -1) * 4 - 2, holes.to(rough.dtype)], 1)
        features = functional.pad(
            features, (0, -width % _STRIDE, 0, -height % _STRIDE), "replicate"
        )
        features = features.to(self.to_pixels.weight.dtype, memory_format=torch.channels_last)
        skips = []
        for layer in self.encoder:
            features = functional.leaky_relu(layer(features), 0.2)
            skips.append(features)
        for layer, skip in zip(self.decoder, skips[-2::-1], strict=True):
            features = functional.leaky_relu(layer(features) + skip, 0.2)
        detail = functional.pixel_shuffle(self.to_pixels(features), 2)[:, :, :height, :width]
        if channels == 1:
            detail = detail.mean(1, True)
        return (rough + detail / 4).clamp(0, 1)

    @classmethod
    def load(cls, path: str | Path | None) -> "GeneratorFiller":
        filler, _ = load_weights(cls, Path(path or SHIPPED / "inpainter.safetensors"), KIND)
        return filler.requires_grad_(False)
