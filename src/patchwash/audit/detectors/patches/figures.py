"""From detections to figures with intervals. Photos are the independent draws, not objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor
from torchvision.ops import box_area, box_iou

from patchwash.attacks.detector_patches import THRESHOLD
from patchwash.audit.detectors.summary import ratio
from patchwash.audit.intervals import jackknife
from patchwash.audit.report import Json
from patchwash.data.objects import Objects
from patchwash.models.detectors.detection_metrics import DetectionScores, score_detections, select
from patchwash.models.detectors.detector import Detections

_GROUPS = 8  # of photos: AP is too slow to leave out one photo at a time


def unlabelled(clean: Detections, truth: Objects) -> Tensor:
    """Sure boxes in a clean photo, away from every label: false alarms, or unlabelled objects."""
    sure, known = select(clean, threshold=THRESHOLD)["boxes"], truth.boxes
    shared = sure[:, None, 2:].minimum(known[:, 2:]) - sure[:, None, :2].maximum(known[:, :2])
    inside = shared.clamp_min(0).prod(2) >= box_area(sure)[:, None] / 2
    return sure[~inside.any(1)]


@dataclass(frozen=True)
class Seen:
    """One photo, as one pipeline saw it."""

    truth: Objects
    found: Detections
    labelled: Detections  #: without the boxes on what may be unlabelled objects
    objects: int
    matched: int
    sure: int  #: matches and false alarms
    hidden_50: int
    hidden_10: int

    @classmethod
    def of(cls, found: Detections, truth: Objects, others: Tensor, label: int) -> Self:
        """An unlabelled neighbour's box must not pass for a trace of a hidden object."""
        boxes, labelled = found["boxes"], found
        whole = apart = score_detections([found], [truth], THRESHOLD, label)
        aside = (box_iou(boxes, others) >= 0.5).any(1) & (box_iou(boxes, truth.boxes) < 0.5).all(1)
        if aside.any():
            scores, labels = found["scores"][~aside], found["labels"][~aside]
            labelled = Detections(boxes=boxes[~aside], scores=scores, labels=labels)
            apart = score_detections([labelled], [truth], THRESHOLD, label)
        counts = whole.objects, whole.matched, whole.matched + whole.false_alarms
        return cls(truth, found, labelled, *counts, apart.hidden_50_count, apart.hidden_10_count)


class Row:
    """All the scored photos under one attack."""

    def __init__(self, photos: Sequence[Seen], label: int) -> None:
        self.photos, self.label = photos, label
        self.objects, self.matched = self._counts("objects"), self._counts("matched")
        self.scores = self._scores([each.found for each in photos])

    @classmethod
    def worst(cls, rows: Sequence["Row"]) -> Self:
        """For each photo, the attack that leaves the fewest objects found."""
        photos = zip(*(row.photos for row in rows), strict=True)
        chosen = [min(each, key=lambda s: (s.matched, -s.hidden_10, -s.sure)) for each in photos]
        return cls(chosen, rows[0].label)

    def figures(self) -> Json:
        apart = self.scores
        if any(each.labelled is not each.found for each in self.photos):
            apart = self._scores([each.labelled for each in self.photos])
        return {
            "ap": self._figure([each.ap for each in self.scores]),
            "ap50": self._figure([each.ap50 for each in self.scores]),
            "ap50_without_unlabelled": self._figure([each.ap50 for each in apart]),
            "precision": ratio(self.matched, self._counts("sure")),
            "recall": ratio(self.matched, self.objects),
            "hidden_50": ratio(self._counts("hidden_50"), self.objects),
            "hidden_10": ratio(self._counts("hidden_10"), self.objects),
            "pr_curve": self.scores[0].pr_curve,
            "found": self.matched.tolist(),
        }

    def cost(self, measure: str, bare: "Row") -> Json | None:
        """How far "ap" or "ap50" lies under that of `bare`, on the same photos."""
        before, after = ([getattr(each, measure) for each in row.scores] for row in (bare, self))
        pairs = zip(before, after, strict=True)
        return self._figure([None if a is None else a - b for a, b in pairs], is_share=False)

    def _figure(self, values: list[float | None], is_share: bool = True) -> Json | None:
        return jackknife(values[0], values[1:], int(self.objects.sum()), is_share)

    def _counts(self, name: str) -> np.ndarray:
        return np.array([getattr(each, name) for each in self.photos])

    def _scores(self, found: list[Detections]) -> list[DetectionScores]:
        """Of all photos, and then without each group of them."""
        everyone = range(len(found))
        groups = np.array_split(everyone, min(_GROUPS, len(found)))
        return [
            score_detections(
                [found[i] for i in some],
                [self.photos[i].truth for i in some],
                THRESHOLD,
                self.label,
            )
            for some in (everyone, *(np.delete(everyone, group).tolist() for group in groups))
        ]
