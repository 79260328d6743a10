"""torchvision's detectors by name, with its weights or the user's."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn
from torchvision import models

from patchwash.errors import PatchwashError
from patchwash.models.detectors.torchvision_detector import COCO, TorchvisionDetector
from patchwash.models.zoo import pretrained, torchvision_detectors, unknown


def load_torchvision_detector(name: str, weights: Path | None = None) -> TorchvisionDetector:
    architecture, _, tag = name.removeprefix("torchvision/").partition(".")
    if architecture in models.list_models(models):
        raise PatchwashError(f"{name} is a classifier, not a detector: use load_classifier")
    if architecture not in (known := torchvision_detectors()):
        raise unknown("torchvision", architecture, known, "detector")
    if weights:
        return TorchvisionDetector(_with_weights(architecture, weights).eval(), name)
    net, chosen = pretrained(architecture, tag)
    return TorchvisionDetector(net.eval(), name, list(chosen.meta["categories"]))


def _with_weights(architecture: str, path: Path) -> nn.Module:
    def build(classes: int) -> Any:
        return models.get_model(architecture, weights_backbone=None, num_classes=classes)

    tensors, net = load_file(path), build(len(COCO))
    for key, value in net.state_dict().items():
        if key in tensors and tensors[key].shape != value.shape:  # a head for other classes
            net = build(max(1, len(COCO) * len(tensors[key]) // len(value)))
            break
    try:
        net.load_state_dict(tensors)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise PatchwashError(f"{path} does not fit {architecture}: {cause}") from error
    return net
