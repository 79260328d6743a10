"""Training: one loop, the losses that harden a classifier, and the cleaners' own recipes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from patchwash.models.model_file import new_classifier, save_classifier
    from patchwash.models.nets.per_class_vae import PerClassVae
    from patchwash.models.nets.pixel_dp import PixelDP
    from patchwash.models.nets.tangent import manifold_angles
    from patchwash.models.nets.vae import Vae
    from patchwash.models.nets.vae_file import load_vae
    from patchwash.train.bound_losses import IbpLoss, LipschitzLoss
    from patchwash.train.elbo import elbo_loss
    from patchwash.train.flag_loss import FlagLoss
    from patchwash.train.flags import fit_flag
    from patchwash.train.loop import fit
    from patchwash.train.losses import FgsmLoss, MaskedLoss, PatchLoss, PgdLoss, cross_entropy

__all__ = [
    "FgsmLoss",
    "FlagLoss",
    "IbpLoss",
    "LipschitzLoss",
    "MaskedLoss",
    "PatchLoss",
    "PerClassVae",
    "PgdLoss",
    "PixelDP",
    "Vae",
    "cross_entropy",
    "elbo_loss",
    "fit",
    "fit_flag",
    "load_vae",
    "manifold_angles",
    "new_classifier",
    "save_classifier",
]

# Names resolve on first use, so that one recipe does not pay for importing the others.
_HOMES = {
    "FgsmLoss": "train.losses",
    "FlagLoss": "train.flag_loss",
    "IbpLoss": "train.bound_losses",
    "LipschitzLoss": "train.bound_losses",
    "MaskedLoss": "train.losses",
    "PatchLoss": "train.losses",
    "PerClassVae": "models.nets.per_class_vae",
    "PgdLoss": "train.losses",
    "PixelDP": "models.nets.pixel_dp",
    "Vae": "models.nets.vae",
    "cross_entropy": "train.losses",
    "elbo_loss": "train.elbo",
    "fit": "train.loop",
    "fit_flag": "train.flags",
    "load_vae": "models.nets.vae_file",
    "manifold_angles": "models.nets.tangent",
    "new_classifier": "models.model_file",
    "save_classifier": "models.model_file",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"patchwash.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'patchwash.train' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
