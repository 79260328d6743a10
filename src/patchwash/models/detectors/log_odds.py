"""Log-odds of the probabilities that detectors compute, without forming those probabilities."""

import torch
from torch import Tensor
from torch.nn import functional

SURE = 30.0  #: stands in for infinity, which would make losses NaN


def of_softmax(logits: Tensor) -> Tensor:
    """Of each entry of the softmax over the last axis."""
    if logits.shape[-1] == 1:
        return logits * 0 + SURE
    best, index = logits.max(-1, keepdim=True)
    others = logits.scatter(-1, index, -torch.inf)
    rest = others.logsumexp(-1, keepdim=True)
    total = torch.logaddexp(best, rest)
    # Only the best entry can exceed one half, so only its complement needs care.
    return (logits - total - torch.log1p(-(others - total).exp())).scatter(-1, index, best - rest)


def of_product(first: Tensor, second: Tensor) -> Tensor:
    """Of `first.sigmoid() * second.sigmoid()`."""
    return -torch.logaddexp(-first, functional.softplus(-first) - second)


def of_root(logits: Tensor) -> Tensor:
    """Of `logits.sigmoid().sqrt()`."""
    return logits + functional.softplus(-functional.logsigmoid(logits) / 2)


def with_background(logits: Tensor, background: int) -> tuple[Tensor, Tensor, Tensor]:
    """Objectness, class and score of a softmax whose first (0) or last (-1) entry is no object.

    Labels keep their places, so a first entry stays as a class that is never found.
    """
    real = slice(None, -1) if background else slice(1, None)
    odds = of_softmax(logits)
    classes, scores = of_softmax(logits[..., real]), odds[..., real]
    if not background:
        classes, scores = (functional.pad(each, (1, 0), value=-SURE) for each in (classes, scores))
    return -odds[..., background], classes, scores
