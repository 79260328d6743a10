"""Any YOLO-style network as a detector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import batched_nms

from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.models.detectors.detector import Candidates, Detections
from patchwash.models.detectors.wrapped_detector import WrappedDetector, extent, with_short_side
from patchwash.models.detectors.yolo_layouts import DECODED, GRIDS, decode_grids, read_decoded
from patchwash.models.hardware import weight_of
from patchwash.models.resizing import resized

_BORDER = 114 / 255
MOST_DETECTIONS = 300


class YoloDetector(WrappedDetector):
    """Letterboxing, decoding and class-wise NMS around `net`, which takes RGB in [0, 1].

    `anchors` are the (width, height) pairs of each map: in cells for v2, else in pixels.
    The long side becomes `input_size`. Then `fit` pads to a multiple of `stride` ("pad") or to
    a "square", or the image is stretched to that square ("stretch").
    """

    def __init__(
        self,
        net: nn.Module,
        class_names: Sequence[str],
        layout: str,
        *,
        anchors: Any = None,
        input_size: int = 640,
        fit: str = "pad",
        stride: int = 32,
        threshold: float = 0.25,
        nms_iou: float = 0.45,
        name: str = "yolo",
    ) -> None:
        super().__init__(net, name, list(class_names))
        check_choice("layout", layout, GRIDS + DECODED)
        check_choice("fit", fit, ("pad", "square", "stretch"))
        check_at_least(1, input_size=input_size, stride=stride)
        if (anchors is None) == (layout in GRIDS):
            raise PatchwashError(f"layout {layout} needs {'' if anchors is None else 'no '}anchors")
        self.anchors = [] if anchors is None else _by_map(anchors)
        self.layout, self.input_size, self.fit, self.stride = layout, input_size, fit, stride
        self.threshold, self.nms_iou = threshold, nms_iou

    def _candidates(self, images: Tensor) -> Candidates:
        scaled = self._scaled(images)
        sides = [max(scaled.shape[2:])] * 2 if self.fit == "square" else scaled.shape[2:]
        height, width = (side + -side % self.stride for side in sides)
        rows, columns = height - scaled.shape[2], width - scaled.shape[3]
        left, top = columns // 2, rows // 2
        seen = functional.pad(scaled, (left, columns - left, top, rows - top), value=_BORDER)
        found = self._decode(seen.to(weight_of(self.net, seen).dtype))
        boxes = found.boxes - found.boxes.new_tensor([left, top] * 2)
        return replace(found, boxes=boxes * (extent(images) / extent(scaled)))

    def _scaled(self, images: Tensor) -> Tensor:
        if self.fit == "stretch":
            return resized(images, [self.size or self.input_size] * 2, antialias=False)
        if self.size:
            return with_short_side(images, self.size)
        scale = self.input_size / max(images.shape[2:])
        shape = [max(1, round(side * scale)) for side in images.shape[2:]]
        return resized(images, shape, antialias=False)  # as OpenCV does

    def _decode(self, seen: Tensor) -> Candidates:
        output, classes = self.net(seen), len(self.class_names)
        if self.layout in DECODED:
            return read_decoded(output, self.layout, classes)
        return decode_grids(output, self.layout, self.anchors, classes, seen.shape[2:])

    def _detect(self, images: Tensor, threshold: float | None) -> list[Detections]:
        found, least = self._candidates(images), self.threshold if threshold is None else threshold
        chosen = [
            self._choose(*each, least) for each in zip(found.boxes, found.scores, strict=True)
        ]
        for each in chosen:
            each["boxes"] = each["boxes"].clamp_min(0).minimum(extent(images))
        return chosen

    def _choose(self, boxes: Tensor, scores: Tensor, threshold: float) -> Detections:
        scores, labels = scores.max(1)
        boxes, labels, scores = (each[scores > threshold] for each in (boxes, labels, scores))
        keep = batched_nms(boxes, scores, labels, self.nms_iou)[:MOST_DETECTIONS]
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def _by_map(anchors: Any) -> list[Tensor]:
    """A list for each map, of pairs or of their numbers in a row, as in a configuration file."""
    maps = [torch.as_tensor(each, dtype=torch.float32) for each in anchors]
    if all(each.shape in ((), (2,)) for each in maps):
        maps = [torch.stack(maps)] if maps else []
    if not maps or any(each.numel() % 2 for each in maps):
        raise PatchwashError("anchors must be (width, height) pairs, in a list for each map")
    return [each.reshape(-1, 2) for each in maps]
