import math

import pytest
import torch

from patchwash.attacks.detector_victim import Sighting
from patchwash.attacks.vanish import PICKS, Vanish
from patchwash.models.detectors.detector import Candidates
from patchwash.threats.worn import NEIGHBOUR, PADDING, WEARER

TRUTH = torch.tensor([[[0.0, 0, 10, 10, WEARER], [20, 0, 30, 10, NEIGHBOUR], [PADDING] * 5]])
# IoU 0.8 and 0.5 with the wearer; 1 with the neighbour; and a box on nothing.
BOXES = [[0.0, 0, 10, 8], [0, 0, 10, 5], [20, 0, 30, 10], [50, 50, 60, 60]]
OBJECTNESS, CLASS = [0.5, 0.9, 0.99, 0.95], [0.6, 0.8, 0.9, 0.1]


def candidates(objectness=OBJECTNESS, boxes=BOXES):
    there, kind = torch.tensor([objectness]), torch.tensor([CLASS])
    logits = there.logit(), kind.logit()[..., None], (there * kind).logit()[..., None]
    return Candidates(*(each.requires_grad_() for each in (torch.tensor([boxes]), *logits)))


def assess(*found, **settings):
    images = torch.zeros(1, 3, 64, 64)
    sighting = Sighting(images, images, images, TRUTH, None, list(found or [candidates()]))
    return Vanish(**settings).assess(sighting)


def overlapping(*scores_and_ious):
    odds = (1 / ((1 - p) / p + math.exp(12 * (0.4 - iou))) for p, iou in scores_and_ious)
    return math.log1p(sum(odds))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pick": "top", "score": "objectness"}, 0.95),
        ({"pick": "top", "score": "class"}, 0.8),
        ({"pick": "top"}, 0.72),
        ({"pick": "top", "neighbours": True}, 0.891),
        ({"pick": "iou"}, 0.3),
        ({"pick": "iou", "iou": 0.85}, 0),
        ({"pick": "iou", "neighbours": True}, (0.3 + 0.891) / 2),
        ({"pick": "iou-score"}, 0.5 * 0.72),
        ({"pick": "iou-score", "score": "class"}, 0.8 * 0.6),
        ({"pick": "iou", "pool": "l2"}, 0.3**2),
        ({"pick": "iou", "pool": "exp"}, math.exp(0.3)),
        ({}, overlapping((0.3, 0.8), (0.72, 0.5))),
        (
            {"neighbours": True},
            (overlapping((0.3, 0.8), (0.72, 0.5)) + overlapping((0.891, 1))) / 2,
        ),
    ],
)
def test_losses_equal_their_closed_forms(settings, expected):
    assert assess(**settings)[0].item() == pytest.approx(expected, abs=1e-5)


def test_an_ensemble_averages_the_losses_and_needs_every_object_hidden_from_all():
    fooled = candidates([0.1, 0.1, 0.99, 0.95])
    loss, met = assess(candidates(), fooled, pick="iou")
    assert loss.item() == pytest.approx((0.3 + 0.06) / 2) and not met
    assert assess(fooled, fooled)[1] and not assess(fooled, neighbours=True)[1]


def test_a_score_that_rounds_to_one_keeps_its_gradient():
    found = candidates()
    found.score_logits.data[0, 1] = 40
    (gradient,) = torch.autograd.grad(assess(found)[0], found.boxes)
    assert gradient[0, 1, 3] > 0.1  # so the box shrinks off its object


@pytest.mark.parametrize("pick", PICKS)
def test_an_empty_box_leaves_the_gradient_finite(pick):
    found = candidates(boxes=[*BOXES[:3], [0.0] * 4])
    inputs = found.boxes, found.score_logits
    gradients = torch.autograd.grad(assess(found, pick=pick)[0], inputs, materialize_grads=True)
    assert all(each.isfinite().all() for each in gradients) and gradients[1].any()
