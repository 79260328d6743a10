"""Trained classifiers as safetensors files.

A file holds weights and their origin, which is one of
- `net`, a key of `NETS`, with all that is needed to build it;
- `library`, the name of a model of timm, torchvision or transformers;
- `code`, the user's own. That name is only ever shown, never imported.
"""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from patchwash.data.labelled import describe_listing, list_labelled
from patchwash.data.preprocess import Preprocess
from patchwash.data.tensor_file import save_tensors
from patchwash.errors import PatchwashError, check_choice
from patchwash.models.classifier import Classifier
from patchwash.models.isolation import isolated
from patchwash.models.small_nets import small_cnn, small_mlp

KIND = "a classifier"

#: Each is called as `build(shape, classes, **settings)`, with settings that JSON can hold.
NETS: dict[str, Callable[..., nn.Module]] = {"small-cnn": small_cnn, "small-mlp": small_mlp}


def net_name(name: str) -> str:
    return name.lower().replace("_", "-")


def new_classifier(
    data: str | Path, net: str = "small-cnn", *, seed: int = 0, **settings: Any
) -> Classifier:
    """An untrained net of `NETS`, sized for the pictures and classes at the path `data`."""
    check_choice("net", net_name(net), NETS)
    preprocess, class_names, classes = describe_listing(list_labelled(Path(data), training=True))
    origin = {
        "net": net_name(net),
        "settings": settings,
        "classes": classes,
        "class_names": class_names,
        "preprocess": asdict(preprocess),
    }
    with isolated(f"cannot build {net}"):
        torch.default_generator.manual_seed(seed)
        return build(origin)


def build(origin: dict[str, Any]) -> Classifier:
    check_choice("net", origin["net"], NETS)
    stored = origin["preprocess"].items()
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored}
    preprocess = Preprocess(**fields)
    shape = preprocess.channels, *preprocess.size
    model = Classifier(
        NETS[origin["net"]](shape, origin["classes"], **origin["settings"]),
        name=origin["net"],
        preprocess=preprocess,
        class_names=origin["class_names"],
        fixed_size=preprocess.size,
        channels=preprocess.channels,
    )
    return with_origin(model, origin)


def with_origin(model: Classifier, origin: Any) -> Classifier:
    model.origin = origin
    return model


def is_built_in(model: nn.Module) -> bool:
    return "net" in _origin_of(model)


def _origin_of(model: nn.Module) -> dict[str, Any]:
    return vars(model).get("origin", {}) if isinstance(model, Classifier) else {}


def save_classifier(
    model: nn.Module, path: str | Path, recipe: dict[str, Any] | None = None
) -> None:
    """Write a file that `load_classifier` opens."""
    net = model.net if isinstance(model, Classifier) else model
    # Copies, since safetensors refuses tied weights.
    tensors = {name: value.to("cpu", copy=True) for name, value in net.state_dict().items()}
    info = {"origin": _origin_of(model) or {"code": None}, "recipe": recipe}
    save_tensors(Path(path).expanduser(), KIND, tensors, info)


def stored_name(model: nn.Module, path: Path) -> str:
    """The name by which `load_classifier` opens the model once it is saved there."""
    code = _origin_of(model).get("code")
    return f"{code}+{path}" if code else str(path)


def is_ours(path: Path) -> bool:
    with isolated(f"cannot read {path}"), safe_open(path, "pt") as file:
        return "patchwash" in (file.metadata() or {})


def load_weights(model: Classifier, tensors: dict[str, Tensor], path: Path) -> None:
    wanted = {name: tuple(value.shape) for name, value in model.net.state_dict().items()}
    found = {name: tuple(value.shape) for name, value in tensors.items()}
    if odd := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
        raise PatchwashError(
            f"{path} does not fit {model.name}: {odd[0]} is {found.get(odd[0], 'missing')} "
            f"in the file and {wanted.get(odd[0], 'missing')} in the model"
        )
    model.net.load_state_dict(tensors)
