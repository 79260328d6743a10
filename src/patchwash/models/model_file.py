"""Trained classifiers as safetensors files.

A file holds weights and their origin, which is one of
- `net`, a key of `NETS`, with all that is needed to build it;
- `library`, the name of a model of timm, torchvision or transformers;
- `code`, the user's own. That name is only ever shown, never imported.

A PixelDP model is stored as the model inside it, and the settings of its noise.
"""

import copy
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from patchwash.data.labelled import describe_listing, list_labelled
from patchwash.data.preprocess import Preprocess
from patchwash.data.tensor_file import save_tensors
from patchwash.errors import PatchwashError, check_choice
from patchwash.models.classifier import Classifier
from patchwash.models.isolation import isolated
from patchwash.models.nets.per_class_vae import PerClassVae
from patchwash.models.nets.pixel_dp import PixelDP, find_pixel_dp
from patchwash.models.nets.small_nets import small_cnn, small_mlp
from patchwash.models.nets.vae import Vaes
from patchwash.spelling import usual_spelling

KIND = "a classifier"
_NOISE = "pixel_dp/"
_LONGEST_SIDE = 8192

Model = TypeVar("Model", bound=nn.Module)

#: Each is called as `build(shape, classes, **settings)`, with settings that JSON can hold.
NETS: dict[str, Callable[..., nn.Module]] = {
    "small-cnn": small_cnn,
    "small-mlp": small_mlp,
    "per-class-vae": PerClassVae,
}


def new_classifier(
    data: str | Path, net: str = "small-cnn", *, seed: int = 0, **settings: Any
) -> Classifier:
    """An untrained net of `NETS`, sized for the pictures and classes at the path `data`."""
    check_choice("net", usual_spelling(net), NETS)
    preprocess, class_names, classes = describe_listing(list_labelled(Path(data), training=True))
    origin = {
        "net": usual_spelling(net),
        "settings": settings,
        "classes": classes,
        "class_names": class_names,
        "preprocess": asdict(preprocess),
    }
    with isolated(f"cannot build {net}"):
        torch.default_generator.manual_seed(seed)
        return build(origin)


def build(origin: dict[str, Any]) -> Classifier:
    if origin["net"] == "vae":
        raise PatchwashError("the file holds a VAE, which classifies only if trained --per-class")
    check_choice("net", origin["net"], NETS)
    preprocess, names = stored_preprocess(origin), origin["class_names"]
    shape = preprocess.channels, *preprocess.size
    model = Classifier(
        NETS[origin["net"]](shape, origin["classes"], **origin["settings"]),
        name=origin["net"],
        preprocess=preprocess,
        class_names=names and [str(name) for name in names],
        fixed_size=preprocess.size,
        channels=preprocess.channels,
    )
    return with_origin(model, origin)


def stored_preprocess(origin: dict[str, Any]) -> Preprocess:
    """Our own nets differ only in their sizes and channels."""
    stored = origin["preprocess"]
    size, resize = tuple(stored["size"]), tuple(stored["resize"] or ())
    (height, width), (rows, columns) = size, resize or size
    check_sides(height, width, rows, columns, stored["channels"])
    return Preprocess(size, resize or None, channels=stored["channels"])


def check_sides(*sides: object) -> None:
    """Sizes from a file, which a caller within `isolated` names."""
    if not all(type(side) is int and 0 < side <= _LONGEST_SIDE for side in sides):
        raise ValueError(f"its sizes must be whole numbers from 1 to {_LONGEST_SIDE}")


def built_to_fit(make: Callable[[], Model], tensors: dict[str, Tensor], path: Path) -> Model:
    """A file's settings may declare any size, so they first meet its weights without memory."""
    with torch.device("meta"):
        _own_weights(make(), tensors, path)
    return make()


def with_origin(model: Classifier, origin: Any) -> Classifier:
    model.origin = origin
    return model


def is_built_in(model: nn.Module) -> bool:
    return "net" in _origin_of(model)


def _origin_of(model: nn.Module) -> dict[str, Any]:
    if isinstance(model, PixelDP):
        return _origin_of(model.model)
    return vars(model).get("origin", {}) if isinstance(model, Classifier | Vaes) else {}


def _net_of(model: nn.Module) -> nn.Module:
    """The part whose weights a file holds."""
    model = noisy.model if (noisy := find_pixel_dp(model)) else model
    return model.net if isinstance(model, Classifier) else model


def checked_path(output: str | os.PathLike[str]) -> Path:
    """Where a model file may go. Under another ending it would not be opened again."""
    path = Path(output).expanduser()
    check_choice("ending", path.suffix.lower(), (".safetensors",))
    if path.is_dir():
        raise PatchwashError(f"{path} is a folder: name a file")
    return path


def save_classifier(
    model: nn.Module, path: str | Path, recipe: dict[str, Any] | None = None
) -> None:
    """Write a file that `load_classifier` opens."""
    file, net = checked_path(path), _net_of(model)
    tensors = _untied(net.state_dict())
    info = {"origin": _origin_of(model) or {"code": None}, "recipe": recipe}
    if noisy := find_pixel_dp(model):
        info["pixel_dp"] = noisy.settings()
        tensors |= {_NOISE + name: value for name, value in noisy.named_buffers(recurse=False)}
    save_tensors(file, KIND, tensors, info)


def _untied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """On the CPU, with copies of those that share memory, which safetensors refuses."""
    tensors = {name: value.cpu() for name, value in tensors.items()}
    owners = {value.untyped_storage().data_ptr(): name for name, value in tensors.items()}
    kept = set(owners.values())
    return {name: value if name in kept else value.clone() for name, value in tensors.items()}


def stored_name(model: nn.Module, path: Path) -> str:
    """The name by which `load_classifier` opens the model once it is saved there."""
    code = _origin_of(model).get("code")
    return f"{code}+{path}" if code else str(path)


def load_weights(
    model: Classifier, tensors: dict[str, Tensor], info: dict[str, Any], path: Path
) -> None:
    """If the file has a noise layer, the model gains it."""
    _net_of(model).load_state_dict(_own_weights(model, tensors, path))
    if settings := info.get("pixel_dp"):
        direction = tensors.get(_NOISE + "direction")
        settings |= {"shape": None if direction is None else direction.shape[1:]}
        # The noise goes in front of the resizing and the normalisation, as it did in training.
        model.net = PixelDP(copy.deepcopy(model), **settings)
        model.normalises, model.fixed_size, model.channels = False, None, None
        for name, value in model.net.named_buffers(recurse=False):
            value.copy_(tensors[_NOISE + name])


def _own_weights(model: nn.Module, tensors: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    tensors = {name: value for name, value in tensors.items() if not name.startswith(_NOISE)}
    wanted = {name: tuple(value.shape) for name, value in _net_of(model).state_dict().items()}
    found = {name: tuple(value.shape) for name, value in tensors.items()}
    if odd := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
        raise PatchwashError(
            f"{path} does not fit {getattr(model, 'name', 'its own settings')}: {odd[0]} is "
            f"{found.get(odd[0], 'missing')} in the file and {wanted.get(odd[0], 'missing')} "
            "in the model"
        )
    return tensors
