"""Training: one loop, the losses that harden a classifier, and the cleaners' own recipes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from patchwash.models.model_file import new_classifier, save_classifier
    from patchwash.train.loop import fit
    from patchwash.train.losses import FgsmLoss, MaskedLoss, PatchLoss, PgdLoss, cross_entropy

__all__ = [
    "FgsmLoss",
    "MaskedLoss",
    "PatchLoss",
    "PgdLoss",
    "cross_entropy",
    "fit",
    "new_classifier",
    "save_classifier",
]

# Names resolve on first use, so that one recipe does not pay for importing the others.
_HOMES = {
    "FgsmLoss": "train.losses",
    "MaskedLoss": "train.losses",
    "PatchLoss": "train.losses",
    "PgdLoss": "train.losses",
    "cross_entropy": "train.losses",
    "fit": "train.loop",
    "new_classifier": "models.model_file",
    "save_classifier": "models.model_file",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"patchwash.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'patchwash.train' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
