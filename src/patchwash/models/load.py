"""Classifiers by name."""

import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import safe_open
from torch import nn

from patchwash.data.tensor_file import load_tensors
from patchwash.errors import PatchwashError
from patchwash.models.classifier import Classifier
from patchwash.models.detectors.detector import library_of, not_a_classifier
from patchwash.models.hugging_face import load_hugging_face
from patchwash.models.isolation import isolated
from patchwash.models.model_file import (
    KIND,
    NETS,
    build,
    built_to_fit,
    load_weights,
    with_origin,
)
from patchwash.models.onnx_model import load_onnx
from patchwash.models.user_code import as_classifier, load_attribute
from patchwash.models.zoo import TIMM_SOURCES, load_timm, load_torchvision
from patchwash.spelling import usual_spelling

WEIGHT_FILES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".h5", ".keras")
DETECTOR_KIND = "a detector"


def load_classifier(name: str | Path) -> Classifier:
    """A model in eval mode that takes images in [0, 1] and returns logits.

    `name` is `timm/NAME` or a bare timm name, `torchvision/NAME`, a Hugging Face name or folder,
    `module:attribute`, `file.py:attribute`, `file.onnx`, or a `file.safetensors` that patchwash
    trained. `NAME+file.safetensors` puts such a file's weights into the model `NAME`.
    """
    name = str(name)
    path = Path(name).expanduser()
    ending = path.suffix.lower()
    if ending == ".safetensors":
        return _load_trained(name)
    if names_code(name):
        return classifier_from_code(load_attribute(name), name)
    refuse_half_a_model(name)
    if ending == ".onnx":
        with isolated(f"cannot load {name}"), quiet():
            return load_onnx(path)
    if usual_spelling(name) in NETS:
        raise PatchwashError(f"{name} has no weights yet: make some with `patchwash train`")
    return _load_from_library(name)


def classifier_from_code(net: nn.Module, name: str) -> Classifier:
    if library_of(net):
        raise not_a_classifier(name)
    return with_origin(as_classifier(net, name), {"code": name})


def names_code(name: str) -> bool:
    """Whether it is `module:attribute` or `file.py:attribute`."""
    other = name.startswith(TIMM_SOURCES) or Path(name).expanduser().exists()
    return bool(re.search(r":[^/\\]*$", name)) and not other


def _load_from_library(name: str) -> Classifier:
    """No name makes this run any code but the libraries' own."""
    path = Path(name).expanduser()
    source = name  # a folder is remembered in full, to be found from anywhere
    if name.startswith("local-dir:"):
        source = f"local-dir:{Path(name.partition(':')[2]).absolute()}"
    with isolated(f"cannot load {name}"), quiet():
        if name.startswith("torchvision/"):
            model = load_torchvision(name)
        elif (path / "config.json").is_file():
            model, source = load_hugging_face(str(path)), str(path.absolute())
        elif name.startswith(("timm/", *TIMM_SOURCES)) or re.fullmatch(r"\w[\w.-]*", name):
            model = load_timm(name)
        elif path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise PatchwashError(f"{name!r} is not a model's name, nor a folder with config.json")
        else:
            model = load_hugging_face(name)
    return with_origin(model, {"library": source})


def _load_trained(name: str) -> Classifier:
    base, path = base_and_file(name)
    if (kind := stored_kind(path)) == DETECTOR_KIND:
        raise not_a_classifier(str(path))
    if kind is None:
        raise only_weights(str(path))
    with isolated(f"cannot load {path}"):
        tensors, info = load_tensors(path, KIND)
        origin = info["origin"]
        if base:
            model = load_classifier(base)
        elif "net" in origin:
            model = built_to_fit(lambda: build(origin), tensors, path)
        elif "library" in origin:
            model = _load_from_library(origin["library"])
        else:
            code = f" ({origin['code']!r} at the time)" if origin["code"] else ""
            raise PatchwashError(
                f"{path} holds weights for a model from your own code{code}, and a file never "
                f"chooses what is run: name both, as in file.py:attribute+{path}"
            )
        load_weights(model, tensors, info, path)
    model.name = name
    return model


def base_and_file(name: str) -> tuple[str, Path]:
    """Either part of BASE+FILE may hold a plus of its own."""
    for start in [0, *(plus.end() for plus in re.finditer(r"\+", name))]:
        if (path := Path(name[start:]).expanduser()).is_file():
            return name[:start].removesuffix("+"), path
    raise PatchwashError(f"cannot load {name}: the file does not exist")


def stored_kind(path: Path) -> str | None:
    """What a safetensors file holds, if patchwash wrote it."""
    with isolated(f"cannot read {path}"), safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("patchwash", "{}")).get("kind")


def refuse_half_a_model(name: str) -> None:
    """Code without an attribute, or weights without code."""
    ending = Path(name).suffix.lower()
    if ending == ".py":
        raise PatchwashError(f"say which attribute of {name} is the model, as in {name}:model")
    if ending in WEIGHT_FILES:
        raise only_weights(name)


def only_weights(name: str) -> PatchwashError:
    return PatchwashError(
        f"{name} is only weights: build the model and load them in a function of your own, "
        "and name it as file.py:function"
    )


@contextmanager
def quiet() -> Iterator[None]:
    from huggingface_hub import utils

    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), utils.disable_progress_bars():
            yield
    finally:
        logging.disable(disabled)
