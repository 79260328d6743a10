"""The loss that trains a VAE, or one for each class."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.errors import PatchwashError
from patchwash.images import check_images
from patchwash.models.classifier import Classifier
from patchwash.models.nets.vae import Vaes

_WARM_UP = 0.1  # of the run, while the KL term grows: latents that it switches off early stay off


def elbo_loss(
    model: nn.Module, images: Tensor, labels: Tensor | None = None, progress: float = 1.0
) -> Tensor:
    """KL(q(z|x) | p(z)) - E log p(x|z) in nats an image, from one draw. Only a `PerClassVae`
    needs labels: each image trains its own class's VAE.
    """
    vaes = model.net if isinstance(model, Classifier) else model
    if not isinstance(vaes, Vaes):
        raise PatchwashError(f"elbo_loss trains a Vae or a PerClassVae, not {type(vaes).__name__}")
    check_images(images)
    rows = vaes.flatten(images)
    places = _places(labels, vaes.copies, rows)
    pixels = rows.new_zeros(vaes.copies, int(places[1].max()) + 1, rows.shape[1])
    pixels[places] = rows
    mean, log_variance = vaes.posterior(pixels)
    latents = mean + torch.randn(mean.shape).to(mean) * (log_variance / 2).exp()
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(2) / 2
    losses = min(1, progress / _WARM_UP) * divergence - vaes.log_likelihood(pixels, latents)
    return losses[places].mean() + rows.shape[1] * math.log(math.tau * vaes.noise**2) / 2


def _places(labels: Tensor | None, copies: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """For each image, its VAE and its number among that VAE's images."""
    if copies == 1:
        labels = rows.new_zeros(len(rows), dtype=torch.long)
    elif labels is None or labels.shape != (len(rows),) or labels.is_floating_point():
        raise PatchwashError("a VAE for each class needs one class number for each image")
    elif not 0 <= labels.min() <= labels.max() < copies:
        raise PatchwashError(f"labels must lie in 0..{copies - 1}, the model's classes")
    labels = labels.long()
    counts = functional.one_hot(labels, copies).cumsum(0)
    return labels, counts.gather(1, labels[:, None])[:, 0] - 1
