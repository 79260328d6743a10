"""How well detections match the true objects: COCO's AP, and the share that is hidden."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from faster_coco_eval import COCO, COCOeval_faster
from torch import Tensor
from torchvision.ops import box_area, box_iou

from patchwash.data.objects import Objects
from patchwash.errors import PatchwashError
from patchwash.models.detectors.detector import Detections

_MATCH_IOU = 0.5


@dataclass(frozen=True)
class DetectionScores:
    """Shares from 0 to 1, or None where there is nothing to take a share of."""

    objects: int  #: without crowds
    matched: int  #: objects that have a detection of their own above the threshold, at IoU 0.5
    false_alarms: int  #: the other detections above the threshold, but for those on crowds
    hidden_50_count: int  #: objects that no detection above the threshold overlaps at IoU 0.5
    hidden_10_count: int
    ap: float | None  #: the mean over classes, and over IoU 0.5, 0.55, ..., 0.95
    ap50: float | None
    pr_curve: list[tuple[float, float]]  #: recall 0, 0.01, ..., 1 and its precision at IoU 0.5

    @property
    def precision(self) -> float | None:
        return _share(self.matched, self.matched + self.false_alarms)

    @property
    def recall(self) -> float | None:
        return _share(self.matched, self.objects)

    @property
    def hidden_50(self) -> float | None:
        return _share(self.hidden_50_count, self.objects)

    @property
    def hidden_10(self) -> float | None:
        return _share(self.hidden_10_count, self.objects)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _check_finite(found: Detections) -> None:
    """NaN fails every comparison, so it would pass for a hidden object."""
    if not (found["scores"].isfinite().all() and found["boxes"].isfinite().all()):
        raise PatchwashError("the detector gave NaN or infinite boxes or scores")


def select(found: Detections, label: int | None = None, threshold: float = -1.0) -> Detections:
    """The detections above a score, of one class or of all."""
    _check_finite(found)
    kept = found["scores"] > threshold
    if label is not None:
        kept &= found["labels"] == label
    return Detections(
        boxes=found["boxes"][kept], scores=found["scores"][kept], labels=found["labels"][kept]
    )


def as_truth(found: Detections, threshold: float = 0.5) -> Objects:
    """A detector's output on a clean photo, to stand in for labels."""
    sure = select(found, threshold=threshold)
    crowd = torch.zeros(len(sure["labels"]), dtype=torch.bool)
    return Objects(sure["boxes"].detach().float().cpu(), sure["labels"].cpu(), crowd)


def found_again(
    found: Detections, boxes: Tensor, iou: float, threshold: float, label: int | None = None
) -> Tensor:
    """For each box, whether a detection above `threshold` overlaps it by `iou` or more."""
    sure = select(found, label, threshold)["boxes"].to(boxes.device)
    return (box_iou(boxes.float(), sure.float()) >= iou).any(1)


def score_detections(
    found: Sequence[Detections],
    truth: Sequence[Objects],
    threshold: float = 0.5,
    label: int | None = None,
) -> DetectionScores:
    """Score one class, or all that `truth` has. For AP, `found` must reach down to low scores."""
    if len(found) != len(truth):
        raise PatchwashError(f"{len(found)} images have detections, but {len(truth)} have labels")
    classes = {n for each in truth for n in each.labels.tolist()} if label is None else {label}
    counts = np.zeros(5, int)
    true_rows, found_rows = [], []
    for image, (detections, objects) in enumerate(zip(found, truth, strict=True)):
        _check_finite(detections)
        boxes, scores = detections["boxes"].detach().cpu().double(), detections["scores"].cpu()
        labels, true_labels = detections["labels"].cpu(), objects.labels.cpu()
        true_boxes, crowd = objects.boxes.detach().cpu().double(), objects.crowd.cpu()
        order = scores.argsort(descending=True, stable=True)
        sure = order[scores[order] > threshold]
        for n in classes & {*true_labels.tolist(), *labels[sure].tolist()}:
            own = true_labels == n
            sure_boxes = boxes[sure[labels[sure] == n]]
            counts += _count(sure_boxes, true_boxes[own & ~crowd], true_boxes[own & crowd])
        true_rows += _rows(image, classes, true_boxes, true_labels, "iscrowd", crowd.long())
        found_rows += _rows(image, classes, boxes, labels, "score", scores)
    tallies: tuple[int, int, int, int, int] = tuple(counts.tolist())
    if not tallies[0]:
        return DetectionScores(*tallies, None, None, [])
    most = max(len(each["scores"]) for each in found)
    recalls, precisions = _precisions(true_rows, found_rows, most)
    curve = list(zip(recalls.tolist(), precisions[0].tolist(), strict=True))
    return DetectionScores(*tallies, float(precisions.mean()), float(precisions[0].mean()), curve)


def _count(sure: Tensor, objects: Tensor, crowds: Tensor) -> list[int]:
    """COCO's matching in one image and class: by falling score, each takes its best free object."""
    overlaps = box_iou(sure, objects).nan_to_num().numpy()
    free, spare = np.ones(len(objects), bool), np.ones(len(sure), bool)
    for index in np.flatnonzero((overlaps >= _MATCH_IOU).any(1)):
        row = overlaps[index] * free
        if row.max() >= _MATCH_IOU:
            free[np.flatnonzero(row == row.max())[-1]] = spare[index] = False
    shared = sure[:, None, 2:].minimum(crowds[:, 2:]) - sure[:, None, :2].maximum(crowds[:, :2])
    on_crowd = (shared.clamp(0).prod(2) / box_area(sure)[:, None] >= _MATCH_IOU).any(1).numpy()
    best = overlaps.max(0, initial=0)
    hidden = (best < 0.5).sum(), (best < 0.1).sum()
    return [len(objects), (~free).sum(), (spare & ~on_crowd).sum(), *hidden]


def _rows(
    image: int, classes: set[int], boxes: Tensor, labels: Tensor, key: str, values: Tensor
) -> list[dict[str, Any]]:
    bboxes = torch.cat([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).clamp(0)], 1)
    return [
        {"image_id": image, "category_id": label, "bbox": bbox, "area": 1.0, key: value}
        for bbox, label, value in zip(
            bboxes.tolist(), labels.tolist(), values.tolist(), strict=True
        )
        if label in classes
    ]


def _precisions(
    true_rows: list[dict[str, Any]], found_rows: list[dict[str, Any]], most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The recalls, and precision by IoU and recall: the mean over the classes that have objects."""
    images = sorted({row["image_id"] for row in (*true_rows, *found_rows)})
    classes = sorted({row["category_id"] for row in true_rows if not row["iscrowd"]})
    shared = {"images": [{"id": n} for n in images], "categories": [{"id": n} for n in classes]}
    truth, found = (
        COCO(shared | {"annotations": [row | {"id": n} for n, row in enumerate(rows, 1)]})
        for rows in (true_rows, found_rows)
    )
    evaluation = COCOeval_faster(truth, found, "bbox", print_function=lambda *_: None)
    params = evaluation.params
    params.areaRng, params.areaRngLbl = params.areaRng[:1], params.areaRngLbl[:1]
    params.maxDets = [max(most, 1)]  # COCO's limit of 100 would cap the recall of busy scenes
    evaluation.evaluate()
    evaluation.accumulate()
    return params.recThrs, evaluation.eval["precision"][:, :, :, 0, 0].mean(2)
