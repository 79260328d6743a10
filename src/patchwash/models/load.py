"""Classifiers by name."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchwash.errors import PatchwashError
from patchwash.models.classifier import Classifier
from patchwash.models.hugging_face import load_hugging_face
from patchwash.models.isolation import isolated
from patchwash.models.onnx_model import load_onnx
from patchwash.models.user_code import as_classifier, load_attribute
from patchwash.models.zoo import TIMM_SOURCES, load_timm, load_torchvision

_WEIGHT_FILES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".safetensors", ".h5", ".keras")


def load_classifier(name: str | Path) -> Classifier:
    """A model in eval mode that takes images in [0, 1] and returns logits.

    `name` is `timm/NAME` or a bare timm name, `torchvision/NAME`, a Hugging Face name or folder,
    `module:attribute`, `file.py:attribute` or `file.onnx`.
    """
    name = str(name)
    path = Path(name).expanduser()
    ending = path.suffix.lower()
    if re.search(r":[^/\\]*$", name) and not name.startswith(TIMM_SOURCES) and not path.exists():
        return as_classifier(load_attribute(name), name)
    if ending == ".py":
        raise PatchwashError(f"say which attribute of {name} is the model, as in {name}:model")
    if ending in _WEIGHT_FILES:
        raise PatchwashError(
            f"{name} is only weights: build the model and load them in a function of your own, "
            "and name it as file.py:function"
        )
    with isolated(f"cannot load {name}"), _quiet():
        if ending == ".onnx":
            return load_onnx(path)
        if name.startswith("torchvision/"):
            return load_torchvision(name)
        if (path / "config.json").is_file():
            return load_hugging_face(str(path))
        if name.startswith(("timm/", *TIMM_SOURCES)) or re.fullmatch(r"\w[\w.-]*", name):
            return load_timm(name)
        if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise PatchwashError(f"{name!r} is not a model's name, nor a folder with config.json")
        return load_hugging_face(name)


@contextmanager
def _quiet() -> Iterator[None]:
    from huggingface_hub import utils

    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), utils.disable_progress_bars():
            yield
    finally:
        logging.disable(disabled)
