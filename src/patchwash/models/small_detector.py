"""A small YOLO-style detector of our own, and its file."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import batched_nms

from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError, check_at_least
from patchwash.models.detector import Candidates, Detections, Detector
from patchwash.models.isolation import isolated
from patchwash.models.small_detector_net import GridNet

KIND = "a detector"
THRESHOLD = 0.5
_NMS_IOU = 0.45
_REACH = 0.2  # of the trained size: how far a box's sides start out from their cell


class SmallDetector(Detector):
    """Each cell predicts the distances to a box's sides, an objectness and class scores."""

    def __init__(self, name: str, class_names: list[str], net: GridNet, size: int) -> None:
        super().__init__(name, class_names)
        self.net, self.size, self.trained_size = net, size, size

    def candidates(self, images: Tensor) -> Candidates:
        return self._run(self.net, images)

    def quick_candidates(self, sample: Tensor, bfloat16: bool) -> Callable[[Tensor], Candidates]:
        return partial(self._run, self.net.folded())

    @torch.no_grad()
    def detect(self, images: Tensor, threshold: float | None) -> list[Detections]:
        found = self.candidates(images)
        limits = found.boxes.new_tensor([images.shape[3], images.shape[2]] * 2)
        out = []
        for boxes, scores in zip(
            found.boxes.clamp_min(0).minimum(limits), found.scores, strict=True
        ):
            cells, labels = torch.where(scores > (THRESHOLD if threshold is None else threshold))
            boxes, scores = boxes[cells], scores[cells, labels]
            keep = batched_nms(boxes, scores, labels, _NMS_IOU)
            out.append({"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]})
        return out

    def centres(self, height: int, width: int) -> Tensor:
        """K x 2: where the cells lie in the network's input, for a grid of this shape."""
        rows, columns = (torch.arange(n, device=self.net.mean.device) for n in (height, width))
        return (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * self.net.stride

    def _run(self, net: nn.Module, images: Tensor) -> Candidates:
        height, width = images.shape[2:]
        shape = [round(side * self.size / min(height, width)) for side in (height, width)]
        seen = images.to(self.net.mean.dtype).expand(-1, 3, -1, -1)
        if shape != [height, width]:
            seen = functional.interpolate(seen, shape, mode="bilinear", antialias=True)
        grid, features = net(seen.contiguous(memory_format=torch.channels_last))
        cells, centres = grid.flatten(2).mT.float(), self.centres(*grid.shape[2:])
        reach = functional.softplus(cells[..., :4]) * (_REACH * self.trained_size)
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], 2)
        scale = boxes.new_tensor([width / shape[1], height / shape[0]] * 2)
        objects, classes = cells[..., 4:5], cells[..., 5:]
        scores = -torch.logaddexp(torch.logaddexp(-objects, -classes), -objects - classes)
        return Candidates(boxes * scale, objects[..., 0], classes, scores, features)

    def save(self, path: Path, recipe: dict[str, Any]) -> None:
        info = {
            "architecture": self.net.architecture,
            "class_names": self.class_names,
            "size": self.trained_size,
            "recipe": recipe,
        }
        save_tensors(path, KIND, self.net.state_dict(), info)


def load_small_detector(path: str | os.PathLike[str], size: int | None = None) -> SmallDetector:
    """What `patchwash train detector` wrote. Images are resized to a short side of `size`."""
    check_at_least(32, size=size)
    file = Path(path).expanduser()
    if not file.is_file():
        raise PatchwashError(f"cannot load the detector {path}: there is no such file")
    with isolated(f"cannot load the detector {path}"):
        tensors, info = load_tensors(file, KIND)
        if info["architecture"] not in timm.list_models():  # other names could start a download
            raise PatchwashError(f"{path} needs {info['architecture']!r}, which this timm lacks")
        net = GridNet(info["architecture"], len(info["class_names"]))
        net.load_state_dict(tensors)
        detector = SmallDetector(str(path), info["class_names"], net, info["size"])
    detector.size = size or detector.size
    return detector.eval()
