"""From decoded pixels to the image that a model was trained on, short of normalising."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchwash.images import as_float, to_grey

Fit = Literal["cover", "squash", "border"]

_SPARE = 64  # times what fills the box


@dataclass(frozen=True)
class Preprocess:
    """Resize, then crop or pad around the centre. Sizes are (height, width)."""

    size: tuple[int, int]
    resize: tuple[int, int] | None = None  #: the box to resize to; by default `size`
    fit: Fit = "cover"  #: fill the box, stretch to it, or stay inside it
    interpolation: str = "bilinear"  #: the name of a Pillow filter
    channels: int = 3
    border: tuple[int, ...] = (0,)  #: the colour of padding, 0..255
    #: transformers resizes tensors and rounds the crop down; timm and torchvision do neither.
    like_transformers: bool = False

    def __call__(self, pixels: np.ndarray) -> Tensor:
        """H x W x 3 of uint8 or uint16 to float C x H x W in [0, 1]."""
        if self._only_scales(pixels):  # on small pictures, the steps below cost more than decoding
            return as_float(torch.from_numpy(pixels.transpose(2, 0, 1).copy()))
        if self.fit == "cover":
            pixels = _middle(pixels, *(self.resize or self.size))
        return self._crop(self._resize(pixels, *self._resized_size(*pixels.shape[:2])))

    def _only_scales(self, pixels: np.ndarray) -> bool:
        return pixels.shape == (*self.size, self.channels) and self.resize in (None, self.size)

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = self.resize or self.size
        if self.fit == "squash":
            return rows, columns
        if self.fit == "cover" and rows == columns:  # the libraries round down only here
            short = min(height, width)
            return rows * height // short, rows * width // short
        ratio = (min if self.fit == "cover" else max)(height / rows, width / columns)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _resize(self, pixels: np.ndarray, height: int, width: int) -> Tensor:
        resample = Image.Resampling[self.interpolation.upper()]
        if pixels.dtype != np.uint8:  # Pillow has deep pixels only in single planes
            planes = [Image.fromarray(pixels[..., c] / np.float32(65535)) for c in range(3)]
            deep = np.stack([np.array(p.resize((width, height), resample)) for p in planes])
            image = torch.from_numpy(deep).clamp_(0, 1)
            return to_grey(image) if self.channels == 1 else image
        picture = Image.fromarray(pixels).convert("L" if self.channels == 1 else "RGB")
        if not self.like_transformers:
            return as_float(_as_tensor(picture.resize((width, height), resample)))
        from torchvision.transforms.v2 import functional

        return as_float(functional.resize(_as_tensor(picture), [height, width], resample.value))

    def _crop(self, image: Tensor) -> Tensor:
        source, target = [], []
        for have, want in zip(image.shape[1:], self.size, strict=True):
            excess = max(have - want, 0)
            start = excess // 2 if self.like_transformers else round(excess / 2)
            margin = max(want - have, 0) // 2
            source.append(slice(start, start + want))
            target.append(slice(margin, margin + have))
        canvas = torch.empty(len(image), *self.size)
        canvas[:] = torch.tensor(self.border).view(-1, 1, 1) / 255
        canvas[:, *target] = image[:, *source]
        return canvas


def _middle(pixels: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A sliver without the ends that a box crops anyway, which enlarged could fill the memory."""
    height, width = pixels.shape[:2]
    top = max(0, height - _SPARE * (1 + width * rows // columns)) // 2
    left = max(0, width - _SPARE * (1 + height * columns // rows)) // 2
    return pixels[top : height - top, left : width - left]


def _as_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)
