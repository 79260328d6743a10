"""A model of the Ultralytics package, which is never imported here."""

from typing import Any

from torch import Tensor

from patchwash.errors import PatchwashError
from patchwash.images import as_float
from patchwash.models.detectors.detector import Candidates, Detections
from patchwash.models.detectors.yolo import MOST_DETECTIONS, YoloDetector
from patchwash.models.detectors.yolo_layouts import corners_of, read_decoded


class UltralyticsDetector(YoloDetector):
    """With the defaults of the package's `predict`, and the logits that its head also returns."""

    def __init__(self, model: Any, name: str) -> None:
        # The outer `YOLO` is a module too, but its `train()` starts a training run.
        net = model.model if hasattr(model, "overrides") else model
        if type(net.model[-1]).__name__ not in ("Detect", "v10Detect"):
            raise PatchwashError(f"{name} has a {type(net.model[-1]).__name__} head, not Detect")
        side = getattr(model, "overrides", {}).get("imgsz", 640)
        super().__init__(
            net,
            [str(net.names[label]) for label in range(len(net.names))],
            "v8",
            input_size=side if isinstance(side, int) else max(side),
            stride=max(32, int(net.stride.max())),
            nms_iou=0.7,
            name=name,
        )

    @property
    def _head(self) -> Any:
        return self.net.get_submodule("model")[-1]  # type: ignore[index]

    def _decode(self, seen: Tensor) -> Candidates:
        head = self._head
        head.shape = None  # its cached anchors may have been made in inference mode
        decoded, raw = self.net(seen)
        if "feats" not in (raw := self._branch(raw)):  # before version 8.4
            return read_decoded(decoded, "v8", len(self.class_names))
        if head.end2end:  # then `decoded` holds only the best boxes
            boxes = as_float(head._inference(raw)[:, :4].mT)
        else:
            boxes = corners_of(as_float(decoded[:, :4].mT))
        logits = as_float(raw["scores"].mT)
        return Candidates(boxes, logits.amax(2), logits, logits, as_float(raw["feats"][-1]))

    def _branch(self, raw: Any) -> dict[str, Any]:
        if isinstance(raw, dict):
            raw = raw.get("one2one" if self._head.end2end else "one2many", raw)
        return raw if isinstance(raw, dict) else {}

    def _choose(self, boxes: Tensor, scores: Tensor, threshold: float) -> Detections:
        if not getattr(self._head, "end2end", False):
            return super()._choose(boxes, scores, threshold)
        best, index = scores.flatten().topk(min(MOST_DETECTIONS, len(scores)))
        best, index, classes = best[best > threshold], index[best > threshold], scores.shape[1]
        return {"boxes": boxes[index // classes], "scores": best, "labels": index % classes}
