"""A small YOLO-style detector of our own, and its file."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional

from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError, check_at_least
from patchwash.models.detectors import log_odds
from patchwash.models.detectors.detector import Candidates
from patchwash.models.detectors.small_detector_net import GridNet
from patchwash.models.detectors.wrapped_detector import WrappedDetector
from patchwash.models.detectors.yolo import YoloDetector
from patchwash.models.isolation import isolated
from patchwash.models.load import DETECTOR_KIND
from patchwash.models.model_file import check_sides

_THRESHOLD = 0.5
_REACH = 0.2  # of the trained size: how far a box's sides start out from their cell


class SmallDetector(YoloDetector):
    """Each cell predicts the distances to a box's sides, an objectness and class scores."""

    net: GridNet

    def __init__(self, name: str, class_names: list[str], net: GridNet, size: int) -> None:
        super().__init__(net, class_names, "v8", stride=1, threshold=_THRESHOLD, name=name)
        self.size = self.trained_size = size

    def decode(self, seen: Tensor) -> Candidates:
        """The net's boxes, in the mode it is in, on RGB images that need no resizing."""
        grid, features = self.net(seen)
        cells, centres = grid.flatten(2).mT.float(), self.centres(*grid.shape[2:])
        reach = functional.softplus(cells[..., :4]) * (_REACH * self.trained_size)
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], 2)
        objects, classes = cells[..., 4:5], cells[..., 5:]
        scores = log_odds.of_product(objects, classes)
        return Candidates(boxes, objects[..., 0], classes, scores, features.float())

    _decode = decode

    def centres(self, height: int, width: int) -> Tensor:
        """K x 2: where the cells lie in the network's input, for a grid of this shape."""
        rows, columns = (torch.arange(n, device=self.net.mean.device) for n in (height, width))
        return (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * self.net.stride

    def _copies(self, sample: Tensor, bfloat16: bool) -> Iterator[WrappedDetector]:
        """Timm joins BatchNorm and activation in one layer, which must be parted to be folded."""
        twin = copy.deepcopy(self)
        for name, layer in list(twin.named_modules()):
            if type(layer) is BatchNormAct2d:
                norm = nn.BatchNorm2d(layer.num_features, layer.eps).to(layer.weight)
                norm.load_state_dict(layer.state_dict())
                twin.set_submodule(name, nn.Sequential(norm, layer.act))
        return YoloDetector._copies(twin, sample, bfloat16)

    def save(self, path: Path, recipe: dict[str, Any]) -> None:
        info = {
            "architecture": self.net.architecture,
            "class_names": self.class_names,
            "size": self.trained_size,
            "recipe": recipe,
        }
        save_tensors(path, DETECTOR_KIND, self.net.state_dict(), info)


def load_small_detector(path: str | os.PathLike[str], size: int | None = None) -> SmallDetector:
    """What `patchwash train detector` wrote. Images are resized to a short side of `size`."""
    check_at_least(32, size=size)
    file = Path(path).expanduser()
    if not file.is_file():
        raise PatchwashError(f"cannot load the detector {path}: there is no such file")
    with isolated(f"cannot load the detector {path}"):
        tensors, info = load_tensors(file, DETECTOR_KIND)
        if info["architecture"] not in timm.list_models():  # other names could start a download
            raise PatchwashError(f"{path} needs {info['architecture']!r}, which this timm lacks")
        check_sides(info["size"])
        names = [str(name) for name in info["class_names"]]
        net = GridNet(info["architecture"], len(names))
        net.load_state_dict(tensors)
        detector = SmallDetector(str(path), names, net, info["size"])
    detector.size = size or detector.size
    return detector.eval()
