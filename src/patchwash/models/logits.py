"""What a classifier's answer must look like."""

import torch
from torch import Tensor

from patchwash.errors import PatchwashError

_SLACK = 0.02  # of a sum of probabilities, which may have been rounded to half precision


class NotLogits(PatchwashError):
    """The model runs, but what it returns is not a classifier's answer."""


def checked_logits(output: object, count: int) -> Tensor:
    """A model's answer for `count` images, as `count` x classes."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise NotLogits(f"the model must return N x classes as a float tensor, not {kind}")
    logits = unsqueezed(output, count)
    if logits.ndim != 2 or len(logits) != count:
        raise NotLogits(
            f"the model must return N x classes, not {tuple(logits.shape)} for N = {count}"
        )
    if logits.shape[1] < 2:
        raise NotLogits(
            "the model has one output, but must return N x classes with at least two classes: "
            "for a binary score z, return torch.cat([torch.zeros_like(z), z], 1)"
        )
    return logits


def unsqueezed(scores: Tensor, count: int) -> Tensor:
    """A model that calls `squeeze()` loses a batch of one, which every search comes down to."""
    return scores[None] if count == 1 and scores.ndim == 1 and len(scores) > 1 else scores


def are_probabilities(scores: Tensor) -> bool:
    """Whether N x classes scores look like a softmax's. A few logits may do so by chance."""
    return bool(scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < _SLACK)


def logits_from(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()
