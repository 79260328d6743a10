"""What light, a lens and a codec do to a print."""

import io
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import clip, to_grey


@dataclass(frozen=True)
class Camera:
    """The range of conditions under which a patch is photographed.

    Attributes:
        contrast: the largest relative change of the patch's contrast.
        brightness: the largest shift of its brightness; a colour cast takes a third of that.
        blur: the least and most Gaussian blur of the picture, in pixels.
        noise: the largest deviation of sensor noise.
        jpeg: the lowest and highest JPEG quality, or None for no compression.
    """

    contrast: float = 0.2
    brightness: float = 0.1
    blur: tuple[float, float] = (0.0, 1.0)
    noise: float = 0.02
    jpeg: tuple[int, int] | None = (60, 95)

    DRAWS: ClassVar[int] = 9  #: uniform numbers that fix one photograph

    def __post_init__(self) -> None:
        check_at_least(0, contrast=self.contrast, brightness=self.brightness, noise=self.noise)
        check_at_least(0, blur=min(self.blur))
        if self.jpeg and not 1 <= self.jpeg[0] <= self.jpeg[1] <= 100:
            raise PatchwashError(f"jpeg must be (lowest, highest) in 1..100, not {self.jpeg}")

    def light(self, colours: Tensor, draws: Tensor) -> Tensor:
        """Light N x ... x C x H x W colours by N x Camera.DRAWS uniform draws."""
        signed = (2 * draws - 1).view(len(draws), *[1] * (colours.ndim - 4), -1, 1, 1)
        gain, offset, cast = signed[..., :1, :, :], signed[..., 1:2, :, :], signed[..., 2:5, :, :]
        shift = self.brightness * (offset + cast[..., : colours.shape[-3], :, :] / 3)
        return clip(colours * (1 + self.contrast * gain) + shift)

    def photograph(self, images: Tensor, draws: Tensor) -> Tensor:
        """Blur, add noise and compress."""
        softness, grain, grain_seed, quality = draws[:, 5:].unbind(1)
        if max(self.blur):
            images = gaussian_blur(images, self.blur[0] + softness * (self.blur[1] - self.blur[0]))
        if self.noise:
            noise = [_noise(images.shape[1:], seed) for seed in grain_seed.tolist()]
            images = images + torch.stack(noise).to(images) * (grain * self.noise).view(-1, 1, 1, 1)
        images = clip(images)
        if self.jpeg:
            low, high = self.jpeg
            images = jpeg(images, (low + quality * (high - low)).round().int().tolist())
        return images


def gaussian_blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blur each image by its own deviation, in pixels."""
    radius = max(1, math.ceil(3 * float(sigmas.max())))
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    taps = (-0.5 * (offsets / sigmas[:, None].clamp_min(1e-3)).square()).softmax(1)
    taps = taps.repeat_interleave(images.shape[1], 0).to(images.dtype)
    planes = functional.pad(images.flatten(0, 1)[None], (radius,) * 4, "replicate")
    for kernel in (taps[:, None, :, None], taps[:, None, None, :]):
        planes = functional.conv2d(planes, kernel, groups=len(taps))
    return planes.reshape(images.shape)


def jpeg(images: Tensor, qualities: list[int]) -> Tensor:
    """A real JPEG round trip. Gradients pass as if it only halved the colour resolution."""
    pixels = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    decoded = []
    for picture, quality in zip(pixels, qualities, strict=True):
        file = io.BytesIO()
        plain = picture[..., 0] if picture.shape[2] == 1 else picture
        Image.fromarray(plain).save(file, "JPEG", quality=quality)
        decoded.append(np.asarray(Image.open(file)).reshape(picture.shape))
    real = torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).to(images) / 255
    if not images.requires_grad:
        return real
    grey = to_grey(images)
    chroma = functional.avg_pool2d(images - grey, 2, ceil_mode=True)
    surrogate = grey + functional.interpolate(chroma, images.shape[2:])
    return real + (surrogate - surrogate.detach())


def _noise(shape: torch.Size, seed: float) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(seed * 2**24)))
