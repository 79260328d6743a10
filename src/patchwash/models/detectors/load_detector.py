"""Object detectors by name."""

import copy
import re
from pathlib import Path

import torch
from torch import nn

from patchwash.errors import PatchwashError
from patchwash.models.classifier import Classifier
from patchwash.models.detectors.detector import Detector, library_of
from patchwash.models.detectors.detector_zoo import load_torchvision_detector
from patchwash.models.detectors.hugging_face_detector import (
    load_hugging_face_detector,
    wrap_hugging_face,
)
from patchwash.models.detectors.small_detector import load_small_detector
from patchwash.models.detectors.torchvision_detector import TorchvisionDetector
from patchwash.models.detectors.ultralytics_detector import UltralyticsDetector
from patchwash.models.hugging_face import detects_objects, read_config
from patchwash.models.isolation import isolated
from patchwash.models.load import (
    DETECTOR_KIND,
    WEIGHT_FILES,
    base_and_file,
    classifier_from_code,
    load_classifier,
    names_code,
    only_weights,
    quiet,
    refuse_half_a_model,
    stored_kind,
)
from patchwash.models.model_file import KIND as CLASSIFIER_KIND
from patchwash.models.user_code import load_attribute
from patchwash.models.zoo import torchvision_detectors


@torch.inference_mode(False)
def load_detector(name: str | Path | nn.Module, size: int | None = None) -> Detector:
    """A detector that takes images in [0, 1]. The network sees their short side at `size`.

    `name` is a Hugging Face name or folder, `torchvision/NAME[+weights.safetensors]`,
    a `file.safetensors` that patchwash trained, or a detector of torchvision, transformers or
    Ultralytics: the module itself, `module:attribute` or `file.py:attribute`.
    """
    if size is not None and not (isinstance(size, int) and size >= 32):
        raise PatchwashError(f"size must be a whole number of pixels, at least 32, not {size!r}")
    shown = type(name).__name__ if isinstance(name, nn.Module) else str(name)
    with isolated(f"cannot load {shown}"), quiet():
        detector = _wrap(name, shown) if isinstance(name, nn.Module) else _load(shown)
    if size is None:
        return detector
    if not hasattr(detector, "size"):
        raise PatchwashError(f"{shown} chooses its own size: leave size out")
    detector = copy.copy(detector)  # it may be the user's own
    vars(detector)["size"] = size
    return detector


@torch.inference_mode(False)
def load_model(name: str | Path) -> Classifier | Detector:
    """Whichever of the two the name gives. The user's own code is run once."""
    name = str(name)
    if names_code(name) and not name.lower().endswith(".safetensors"):
        if not library_of(net := load_attribute(name)):
            return classifier_from_code(net, name)
        with isolated(f"cannot load {name}"), quiet():
            return _wrap(net, name)
    return load_detector(name) if is_detector(name) else load_classifier(name)


def is_detector(name: str | Path | nn.Module) -> bool:
    """Reads no weights, except that the user's own code must be run to see what it makes."""
    if isinstance(name, nn.Module):
        return library_of(name) is not None
    name = str(name)
    with isolated(f"cannot load {name}"), quiet():
        if name.lower().endswith(".safetensors"):
            base, path = base_and_file(name)
            kind = stored_kind(path)
            return is_detector(base) if base and not kind else kind == DETECTOR_KIND
        if names_code(name):
            return is_detector(load_attribute(name))
        if name.startswith("torchvision/"):
            return name.removeprefix("torchvision/").partition(".")[0] in torchvision_detectors()
        source = _hugging_face_source(name)
        return source is not None and detects_objects(read_config(source))


def _load(name: str) -> Detector:
    ending = Path(name).suffix.lower()
    if ending == ".safetensors":
        base, path = base_and_file(name)
        if (kind := stored_kind(path)) == CLASSIFIER_KIND:
            raise PatchwashError(f"{path} is a classifier, not a detector: use load_classifier")
        if base.startswith("torchvision/"):
            return load_torchvision_detector(base, path)
        if base or not kind:
            raise only_weights(str(path))
        return load_small_detector(path)
    if names_code(name):
        return _wrap(load_attribute(name), name)
    refuse_half_a_model(name)
    if ending == ".onnx":
        raise PatchwashError(f"{name}: ONNX files open only as classifiers, with load_classifier")
    if name.startswith("torchvision/"):
        return load_torchvision_detector(name)
    if source := _hugging_face_source(name):
        return load_hugging_face_detector(source)
    raise PatchwashError(
        f"{name!r} is not a detector: name one of Hugging Face, torchvision/NAME or "
        "file.py:attribute (classifiers open with load_classifier)"
    )


def _hugging_face_source(name: str) -> str | None:
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return str(path)
    is_file = path.exists() or path.suffix.lower() in (".onnx", ".py", *WEIGHT_FILES)
    return name if re.fullmatch(r"(?!timm/)\w[\w.-]*/[\w.-]+", name) and not is_file else None


def _wrap(net: nn.Module, name: str) -> Detector:
    if isinstance(net, Detector):
        return net
    if any(each.is_inference() for each in net.parameters()):  # these could give no gradient
        net = copy.deepcopy(net)
    match library_of(net):
        case "torchvision":
            return TorchvisionDetector(net, name)
        case "transformers":
            return wrap_hugging_face(net, name)
        case "ultralytics":
            return UltralyticsDetector(net, name)
    raise PatchwashError(
        f"{name} is not a detector of torchvision, transformers or Ultralytics: wrap a YOLO "
        "network in patchwash.YoloDetector, and open a classifier with load_classifier"
    )
