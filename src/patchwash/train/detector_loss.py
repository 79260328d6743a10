"""The small detector's loss: the cells around an object's middle answer for it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torchvision.ops import box_area, box_iou, generalized_box_iou_loss

from patchwash.models.detectors.detector import Candidates
from patchwash.train.boxed_photos import OTHER, UNSURE, Scene

_MIDDLE = 0.25  # of a box's sides: the half axes of the ellipse that holds its cells
_POOR_IOU, _GOOD_IOU = 0.2, 0.7  # objectness rises between them, and passes 0.5 near IoU 0.5
_BOX_WEIGHT, _CLASS_WEIGHT, _OTHER_WEIGHT = 3.0, 0.5, 0.3


def detector_loss(
    found: Candidates, centres: Tensor, stride: int, scenes: Sequence[Scene]
) -> Tensor:
    """Objectness is learnt from objects of all classes, so the class score has a job of its own."""
    with torch.no_grad():
        each = [_targets(b, centres, stride, s) for b, s in zip(found.boxes, scenes, strict=True)]
        boxes, labels, shares, overlaps, empty = map(torch.stack, zip(*each, strict=True))
        owned = shares > 0
        weights = shares * torch.where(labels == OTHER, _OTHER_WEIGHT, 1)
        quality = ((overlaps - _POOR_IOU) / (_GOOD_IOU - _POOR_IOU)).clamp(0, 1) * owned
        classes = torch.arange(found.class_logits.shape[2], device=labels.device)
        wanted = (labels[..., None] == classes) & owned[..., None]
        # Background that looks like an object is also of no class.
        class_weights = shares + empty * found.objectness
    box = generalized_box_iou_loss(found.boxes[owned], boxes[owned]) @ weights[owned]
    objects = cross_entropy(found.object_logits, quality, weights + empty, reduction="sum")
    kinds = cross_entropy(
        found.class_logits, wanted.float(), class_weights[..., None], reduction="sum"
    )
    return (_BOX_WEIGHT * box + objects + _CLASS_WEIGHT * kinds) / weights.sum().clamp_min(1)


def _targets(predicted: Tensor, centres: Tensor, stride: int, scene: Scene) -> tuple[Tensor, ...]:
    """For each cell: its object's box, label, weight and IoU, and whether it is background."""
    # A box far outside gives a scene without objects something to index.
    boxes = torch.cat(
        [predicted.new_tensor(scene.boxes), predicted.new_tensor([[-99, -99, -98, -98]])]
    )
    labels = torch.tensor([*scene.labels, UNSURE], device=boxes.device)
    extents = boxes[:, 2:] - boxes[:, :2]
    offsets = (centres[:, None] - (boxes[:, :2] + boxes[:, 2:]) / 2).abs()
    distances = (offsets / (_MIDDLE * extents).clamp_min(0.75 * stride)).norm(dim=2)
    near = (distances < 1) & (labels != UNSURE)
    # Wanted classes come first, so that a bag does not take its owner's cells; then small boxes.
    rank = box_area(boxes) + (labels == OTHER) * box_area(boxes).max()
    owner = torch.where(near, rank, torch.inf).argmin(1)
    owned, overlaps = near.any(1), box_iou(predicted, boxes)
    counts = torch.bincount(owner[owned], minlength=len(boxes)).clamp_min(1)
    shares = owned * (6 / counts[owner]).sqrt()  # large objects have many cells
    unsure = ((offsets < extents / 2).all(2) & (labels == UNSURE)).any(1)
    empty = ~owned & ~unsure & (overlaps.amax(1) < 0.5)
    return boxes[owner], labels[owner], shares, overlaps.gather(1, owner[:, None])[:, 0], empty
