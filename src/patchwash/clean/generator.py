"""The TVR paper's trained filler, slimmed: five stride-2 convolutions and a mirrored decoder."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.clean.fillers import Filler, pyramid_fill
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError

SHIPPED_WEIGHTS = Path(__file__).parent / "weights" / "inpainter.safetensors"
_KIND = "inpainter weights"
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
        channels, height, width = images.shape[1:]
        rough = pyramid_fill(images, holes)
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

    def save(self, path: Path, recipe: dict[str, Any]) -> None:
        save_tensors(path, _KIND, {k: v.half() for k, v in self.state_dict().items()}, recipe)

    @classmethod
    def load(cls, path: Path) -> "GeneratorFiller":
        weights, _ = load_tensors(path, _KIND)
        with torch.device("meta"):  # a random start would advance the user's random state
            filler = cls()
        try:
            filler.load_state_dict({k: v.float() for k, v in weights.items()}, assign=True)
        except RuntimeError as error:
            raise PatchwashError(f"the weights in {path} do not fit the inpainter") from error
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise PatchwashError(f"the weights in {path} hold NaN or infinite values")
        return filler.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
