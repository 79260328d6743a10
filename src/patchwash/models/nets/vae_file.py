"""Open the VAE in a model file."""

import os
from pathlib import Path

from patchwash.data.tensor_file import load_tensors
from patchwash.errors import PatchwashError
from patchwash.models.isolation import isolated
from patchwash.models.model_file import KIND, built_to_fit, stored_preprocess
from patchwash.models.nets.vae import Vae


def load_vae(path: str | os.PathLike[str]) -> Vae:
    """What `patchwash train vae` wrote, or `fit` or `save_classifier` for a `Vae`, in eval mode."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise PatchwashError(f"cannot load the VAE {path}: there is no such file")
    with isolated(f"cannot load the VAE {path}"):
        tensors, info = load_tensors(file, KIND)
        origin = info["origin"]
        if origin.get("net") != "vae":
            raise PatchwashError(
                f"{path} holds a classifier, not one VAE of all the data: make that with "
                "`patchwash train vae`, without --per-class"
            )
        preprocess = stored_preprocess(origin)
        shape = preprocess.channels, *preprocess.size
        vae = built_to_fit(lambda: Vae(shape, **origin["settings"]), tensors, file)
        vae.load_state_dict(tensors)
    return vae.eval()
