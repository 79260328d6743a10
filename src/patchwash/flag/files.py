"""The kinds of flag by name, and their files."""

import os
from pathlib import Path

import torch
from torch import nn

from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError, check_choice
from patchwash.flag.artifacts import Combined, Density, Uncertainty
from patchwash.flag.base import Flag, fingerprint_of
from patchwash.flag.pixels import Blur, Pca
from patchwash.flag.subnetwork import Subnetwork
from patchwash.models.isolation import isolated

_KIND = "a flag"
KINDS: dict[str, type[Flag]] = {
    each.kind: each for each in (Subnetwork, Density, Uncertainty, Combined, Pca, Blur)
}


def save(flag: Flag, path: str | os.PathLike[str]) -> None:
    """Write the flag without its model, which the file knows by a fingerprint."""
    info = {
        "method": flag.kind,
        "shape": flag.shape,
        "settings": flag.settings,
        "model": flag.fingerprint,
    }
    save_tensors(Path(path).expanduser(), _KIND, flag.state_dict(), info)


@torch.inference_mode(False)  # or its score could never be differentiated
def load(path: str | os.PathLike[str], model: nn.Module) -> Flag:
    """The stored flag, on the model that it was fitted to and on that model's device."""
    tensors, info = load_tensors(Path(path).expanduser(), _KIND)
    with isolated(f"cannot load the flag in {path}"):
        check_choice("flag", info["method"], KINDS)
        check_fitted_to(model, info["model"], str(path))
        flag = KINDS[info["method"]](model, tuple(info["shape"]), **info["settings"])
        for name, empty in list(flag.named_buffers()):
            if not empty.numel():  # its size came from the data
                owner, _, own_name = name.rpartition(".")
                setattr(flag.get_submodule(owner), own_name, tensors[name].clone())
        flag.load_state_dict(tensors)
    return flag.to(flag.threshold.device).requires_grad_(False).eval()


def check_fitted_to(model: nn.Module, fingerprint: str, name: str) -> None:
    if fingerprint_of(model) != fingerprint:
        raise PatchwashError(
            f"{name} was fitted to a model with other weights: give that model, "
            "or fit a flag to this one with `patchwash train flag`"
        )
