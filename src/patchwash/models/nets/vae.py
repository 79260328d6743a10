"""Small variational autoencoders: Kingma and Welling, "Auto-Encoding Variational Bayes" (2014)."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.data.preprocess import Preprocess
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import pass_size
from patchwash.models.nets.small_nets import Shape

_MOST_PIXELS = 64 * 64
_MOST_VALUES = 400_000  # over all classes: 100 of CIFAR's size fit
_MOST_LATENTS = 64
_NOISE = 0.15
_GAIN = 0.25  # `fit` takes steps of 0.01, and these wide layers need smaller ones


class Linears(nn.Module):
    """Separate linear layers, run as one on copies x N x inputs."""

    def __init__(self, copies: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.copies, self.inputs, self.outputs = copies, inputs, outputs
        # Flat, or an optimiser for matrices would take the copies for rows and mix them.
        weight = torch.randn(copies * inputs * outputs)
        self.weight = nn.Parameter(weight.div_(_GAIN).div_(inputs**0.5).div_(2))
        self.bias = nn.Parameter(torch.zeros(copies * outputs))

    def affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The matrices and the offsets that `forward` applies."""
        weight, bias = self._views(dtype)
        return _GAIN * weight, _GAIN * bias

    def forward(self, values: Tensor) -> Tensor:
        weight, bias = self._views(values.dtype)
        return torch.baddbmm(bias, values, weight, beta=_GAIN, alpha=_GAIN)

    def _views(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        shape = self.copies, -1, self.outputs
        return self.weight.to(dtype).view(shape), self.bias.to(dtype).view(shape)


class Vaes(nn.Module):
    """Separate VAEs with a normal prior, whose pixels have normal noise of deviation `noise`."""

    def __init__(self, shape: Shape, copies: int, latent: int, hidden: int, noise: float) -> None:
        super().__init__()
        _check_size(shape, copies, latent)
        check_at_least(1, latent=latent, hidden=hidden)
        check_at_least(0.001, noise=noise)
        self.shape, self.copies, self.noise = tuple(shape), copies, noise
        values = math.prod(shape)
        self.encoder = nn.Sequential(
            Linears(copies, values, hidden), nn.SiLU(), Linears(copies, hidden, 2 * latent)
        )
        self.expand, self.paint = Linears(copies, latent, hidden), Linears(copies, hidden, values)
        self.origin: dict[str, Any] = {
            "settings": {"latent": latent, "hidden": hidden, "noise": noise},
            "preprocess": asdict(Preprocess((shape[1], shape[2]), channels=shape[0])),
        }

    def flatten(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.shape:
            raise PatchwashError(
                f"this VAE takes images of N x {' x '.join(map(str, self.shape))}, "
                f"not {' x '.join(map(str, images.shape))}"
            )
        return images.flatten(1)

    def posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-variance of the latents. Here on, tensors are copies x N x values."""
        mean, log_variance = self.encoder(pixels - 0.5).chunk(2, 2)
        return mean, log_variance

    def draw(self, latents: Tensor) -> Tensor:
        return self.paint(functional.silu(self.expand(latents)))

    def log_likelihood(self, pixels: Tensor, latents: Tensor) -> Tensor:
        """log p(x | z), less its constant."""
        return (pixels - self.draw(latents)).square().sum(2) / (-2 * self.noise**2)


class Vae(Vaes):
    """A VAE for images of `shape`, channels x height x width. Calling it reconstructs them."""

    def __init__(
        self, shape: Shape, latent: int = 16, hidden: int = 256, noise: float | None = None
    ) -> None:
        noise = usual_noise(shape, _NOISE) if noise is None else noise
        super().__init__(shape, 1, latent, hidden, noise)
        self.origin |= {"net": "vae"}

    def encode(self, images: Tensor) -> Tensor:
        """The mean of each image's posterior, N x latent."""
        return self.posterior(self.flatten(images)[None])[0][0]

    def decode(self, latents: Tensor) -> Tensor:
        """Images, which may stray a little outside [0, 1]."""
        return self.draw(latents[None])[0].unflatten(1, self.shape)

    def forward(self, images: Tensor) -> Tensor:
        parts = images.split(pass_size(images))
        return torch.cat([self.decode(self.encode(part)).clamp(0, 1) for part in parts])


def usual_noise(shape: Shape, at_28_pixels: float) -> float:
    """It grows with the image, so that the KL term weighs the same at any resolution."""
    return at_28_pixels * math.sqrt(math.prod(shape)) / 28


def _check_size(shape: Shape, copies: int, latent: int) -> None:
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise PatchwashError(f"shape must be (1 or 3 channels, height, width), not {tuple(shape)}")
    if shape[1] * shape[2] > _MOST_PIXELS:
        raise PatchwashError(
            f"a VAE takes images of at most {_MOST_PIXELS} pixels, such as 64 x 64: shrink them"
        )
    if copies * math.prod(shape) > _MOST_VALUES:
        raise PatchwashError(
            f"images of this size allow a VAE each for at most {_MOST_VALUES // math.prod(shape)} "
            f"classes, not {copies}"
        )
    if latent > _MOST_LATENTS:
        raise PatchwashError(f"latent must be at most {_MOST_LATENTS}, not {latent}")
