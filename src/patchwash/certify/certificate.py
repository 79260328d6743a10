"""What every certification method returns."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from patchwash.errors import PatchwashError

NO_CLASS = -1


@dataclass(frozen=True)
class Certificate:
    """One entry per image."""

    prediction: Tensor
    """The defended model's class, or -1 where its logits hold a NaN."""
    certified: Tensor
    """Whether the prediction is the true label under every attack within the threat."""


def votes(logits: Tensor) -> Tensor:
    """The first largest logit's class. A NaN, which `argmax` would pick, votes for no class."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), NO_CLASS)


def as_labels(labels: Tensor | Sequence[int], count: int) -> Tensor:
    wanted = f"labels must be {count} class indices, one per image"
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        raise PatchwashError(f"{wanted}, not {reprlib.repr(labels)}") from None
    if labels.shape != (count,) or (count and labels.is_floating_point()):
        raise PatchwashError(f"{wanted}, not {labels.dtype} of shape {tuple(labels.shape)}")
    return labels.long()


def check_classes(labels: Tensor, classes: int) -> None:
    if wrong := labels[(labels < 0) | (labels >= classes)].tolist():
        raise PatchwashError(f"label {wrong[0]} is not one of the model's {classes} classes")
