"""Bilinear resizing, for what detectors see and for what is printed."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional


def resized(images: Tensor, size: Sequence[int] | None, antialias: bool = True) -> Tensor:
    """One C x H x W picture or a batch, at (height, width). With None, as it is."""
    if size is None or tuple(size) == images.shape[-2:]:
        return images
    if images.ndim == 3:
        return resized(images[None], size, antialias)[0]
    return functional.interpolate(images, tuple(size), mode="bilinear", antialias=antialias)
