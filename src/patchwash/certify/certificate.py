"""What every certification method returns."""

from dataclasses import dataclass

from torch import Tensor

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
