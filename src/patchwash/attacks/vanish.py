"""The goal of attacks on detectors: that an object is no longer found."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from patchwash.attacks.detector_victim import Sighting
from patchwash.attacks.goals import Goal, Outcome
from patchwash.errors import PatchwashError, check_choice
from patchwash.models.detectors.detector import Candidates
from patchwash.threats.worn import PADDING, WEARER

SCORES = ("objectness", "class", "product")
PICKS = ("overlapping", "top", "iou", "iou-score")
POOLS = ("mean", "l2", "exp")
_LOGITS_PER_IOU = 12
_NO_BOX = -30.0


@dataclass(frozen=True)
class Vanish(Goal):
    """Lower the score of the boxes on each wearer.

    Attributes:
        score: a box's objectness, its class score, or their product.
        pick: which boxes count. "top" is the highest score in the image (Thys et al.), but for
            boxes on neighbours that may stay. "iou" is the box that overlaps the object most, if
            by more than `iou`. "iou-score" is the highest IoU times score. "overlapping" takes all
            boxes by their log-odds, which do not saturate, and is as glad to push a box off the
            object as to lower its score.
        pool: over a batch. "l2" and "exp" weigh the images that are still seen best.
        neighbours: also hide objects of the class that wear nothing.
    """

    score: str = "product"
    pick: str = "overlapping"
    pool: str = "mean"
    iou: float = 0.4
    neighbours: bool = False

    def __post_init__(self) -> None:
        check_choice("score", self.score, SCORES)
        check_choice("pick", self.pick, PICKS)
        check_choice("pool", self.pool, POOLS)
        if not 0 <= self.iou < 1:
            raise PatchwashError(f"iou must lie in [0, 1), not {self.iou}")
        if self.iou != Vanish.iou and self.pick in ("top", "iou-score"):
            raise PatchwashError(f"the pick {self.pick!r} has no threshold: leave iou out")

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        assert isinstance(outcome, Sighting)
        boxes, roles = outcome.labels[..., :4], outcome.labels[..., 4]
        wanted = roles != PADDING if self.neighbours else roles == WEARER
        # Padding gets an area, or its IoU with an empty box would have a NaN gradient.
        boxes = boxes.where(roles[..., None] != PADDING, boxes.new_tensor([-2, -2, -1, -1]))
        losses, seen = [], []
        for found in outcome.candidates:
            overlaps = box_iou(boxes, found.boxes.float()).nan_to_num(0)
            each = self._object_losses(found, overlaps, wanted).where(wanted, 0)
            losses.append(each.sum(1) / wanted.sum(1).clamp_min(1))
            unsure = found.score_logits.mT <= 0
            seen.append(((overlaps >= 0.5) & ~unsure & wanted[..., None]).flatten(1).any(1))
        loss = torch.stack(losses).mean(0)
        # A descent rescales its gradient, so a convex function of each loss is a weighted mean.
        pooled = {"mean": loss, "l2": loss.square(), "exp": loss.exp()}[self.pool]
        return pooled, ~torch.stack(seen).any(0)

    def achieved(self, outcome: Outcome) -> Tensor:
        return self.assess(outcome)[1]

    def _object_losses(self, found: Candidates, overlaps: Tensor, wanted: Tensor) -> Tensor:
        """N x M, from the N x M x K overlaps of objects and candidates."""
        by_score = found.object_logits, found.class_logits[..., 0], found.score_logits[..., 0]
        logits = by_score[SCORES.index(self.score)].float()[:, None].expand_as(overlaps)
        if self.pick == "top":
            most, whose = overlaps.max(1)
            counts = wanted.gather(1, whose) | (most == 0)
            return logits.where(counts[:, None], _NO_BOX).amax(2).sigmoid()
        if self.pick == "iou-score":
            return (overlaps.detach() * logits.sigmoid()).amax(2)
        if self.pick == "iou":
            most, which = overlaps.max(2, keepdim=True)
            return (logits.gather(2, which).sigmoid() * (most > self.iou))[..., 0]
        # A box finds the object while both its score and its overlap hold: a soft minimum.
        found_by = -torch.logaddexp(-logits, _LOGITS_PER_IOU * (self.iou - overlaps))
        return functional.softplus(found_by.where(overlaps > 0, _NO_BOX).logsumexp(2))
