"""How a model is run, so that a certificate describes it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from patchwash.errors import PatchwashError, lack_of_memory
from patchwash.models.frozen import frozen
from patchwash.models.logits import checked_logits


@contextmanager
def direct_convolutions() -> Iterator[None]:
    """Make each output of a convolution a plain sum of its own products.

    cuDNN shortens them to TF32 by default. It and NNPACK may also choose Winograd's method or the
    FFT, which spread one value's rounding error over its neighbours.
    """
    # `cudnn.flags` would reset the user's other settings as well.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def as_certified(model: nn.Module, device: torch.device) -> Iterator[None]:
    """In eval mode and in its own precision, with direct convolutions."""
    with frozen(model), torch.autocast(device.type, enabled=False), direct_convolutions():
        yield


@contextmanager
def no_gradients() -> Iterator[None]:
    # Inference mode hides the changes in place that recording and sharing features must notice.
    with torch.inference_mode(False), torch.no_grad():
        yield


def run_model(model: nn.Module, images: Tensor) -> Tensor:
    try:
        return checked_logits(model(images), len(images))
    except RuntimeError as error:
        cause = lack_of_memory(error) or str(error).partition("\n")[0]
        raise PatchwashError(f"the model fails on {tuple(images.shape)} images: {cause}") from error
