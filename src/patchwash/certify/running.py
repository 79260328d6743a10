"""How a model is run, so that a certificate describes it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from patchwash.errors import PatchwashError
from patchwash.models.frozen import frozen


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
        logits = model(images)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise PatchwashError(f"the model fails on {tuple(images.shape)} images: {cause}") from error
    if isinstance(logits, Tensor) and logits.ndim == 1 == len(images):
        logits = logits[None]  # the model squeezed a batch of one away
    found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if isinstance(found, str) or len(found) != 2 or found[0] != len(images) or found[1] < 2:
        raise PatchwashError(f"the model must return N x classes logits, 2 or more, not {found}")
    return logits
