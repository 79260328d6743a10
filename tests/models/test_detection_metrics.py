from dataclasses import replace

import numpy as np
import pytest
import torch

from patchwash.data.objects import Objects
from patchwash.errors import PatchwashError
from patchwash.models.detectors.detection_metrics import as_truth, found_again, score_detections

A, B, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]


def detections(boxes=(), scores=(), labels=None):
    return {
        "boxes": torch.tensor(boxes).float().reshape(-1, 4),
        "scores": torch.tensor(scores).float(),
        "labels": torch.tensor(labels or [0] * len(boxes)).long(),
    }


def objects(boxes=(), labels=None, crowd=None):
    found = detections(boxes, labels=labels)
    return Objects(found["boxes"], found["labels"], torch.tensor(crowd or [0] * len(boxes)).bool())


def overlap(box, other, crowd=False):
    width = max(0, min(box[2], other[2]) - max(box[0], other[0]))
    shared = width * max(0, min(box[3], other[3]) - max(box[1], other[1]))
    own, others = ((b[2] - b[0]) * (b[3] - b[1]) for b in (box, other))
    return shared / (own if crowd else own + others - shared)


def brute_force_hits(found, truth, label, iou):
    """By falling score: each detection's score and whether it is right, but for those on crowds."""
    hits = []
    for each, true in zip(found, truth, strict=True):
        free = true.of(label).tolist()
        crowds = true.boxes[true.crowd & (true.labels == label)].tolist()
        own = each["labels"] == label
        pairs = zip(each["scores"][own].tolist(), each["boxes"][own].tolist(), strict=True)
        for score, box in sorted(pairs, reverse=True):
            best = max(free, key=lambda other: overlap(box, other), default=None)
            if best and overlap(box, best) >= iou:
                free.remove(best)
                hits.append((score, True))
            elif not any(overlap(box, crowd, True) >= iou for crowd in crowds):
                hits.append((score, False))
    return sorted(hits, reverse=True)


def brute_force_curve(found, truth, label, iou):
    right = np.cumsum([hit for _, hit in brute_force_hits(found, truth, label, iou)])
    count = sum(len(true.of(label)) for true in truth)
    points = [(n / count, n / rank) for rank, n in enumerate(right, 1)]
    return [
        max([p for r, p in points if r >= least], default=0) for least in np.linspace(0, 1, 101)
    ]


def random_scene(rng):
    count = rng.integers(7)
    starts = rng.uniform(0, 40, (count, 2))
    boxes = np.hstack([starts, starts + rng.uniform(15, 40, (count, 2))])
    labels = rng.choice([0, 3, 7], count)
    picks = rng.integers(max(count, 1), size=2 * count)
    guesses = boxes[picks] + rng.uniform(-7, 7, (len(picks), 4)) * rng.random((len(picks), 1))
    guessed = np.where(rng.random(len(picks)) < 0.2, 3, labels[picks])
    return (
        detections(guesses.tolist(), rng.random(len(picks)).tolist(), guessed.tolist()),
        objects(boxes.tolist(), labels.tolist(), (rng.random(count) < 0.2).tolist()),
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("label", [None, 3])
def test_scores_equal_brute_force(seed, label, capfd):
    rng = np.random.default_rng(seed)
    found, truth = zip(*(random_scene(rng) for _ in range(12)), strict=True)
    scores = score_detections(found, truth, 0.4, label)
    assert capfd.readouterr() == ("", "")

    labels = [0, 3, 7] if label is None else [label]
    ious = np.linspace(0.5, 0.95, 10)
    curves = np.array([[brute_force_curve(found, truth, n, iou) for n in labels] for iou in ious])
    assert 0 < scores.ap == pytest.approx(curves.mean())
    assert scores.ap50 == pytest.approx(curves[0].mean())
    assert np.allclose(scores.pr_curve, np.c_[np.linspace(0, 1, 101), curves[0].mean(0)])
    sure = [hit for n in labels for s, hit in brute_force_hits(found, truth, n, 0.5) if s > 0.4]
    assert scores.precision == pytest.approx(np.mean(sure))
    assert scores.recall == sum(sure) / sum(len(true.of(n)) for true in truth for n in labels)
    for iou, hidden in ((0.5, scores.hidden_50), (0.1, scores.hidden_10)):
        pairs = [(each, true, n) for each, true in zip(found, truth, strict=True) for n in labels]
        seen = torch.cat([found_again(each, true.of(n), iou, 0.4, n) for each, true, n in pairs])
        assert hidden == pytest.approx(1 - seen.double().mean().item())


def test_right_wrong_right_in_closed_form():
    scores = score_detections([detections([A, FAR, B], [0.9, 0.8, 0.3])], [objects([A, B])])
    assert [scores.ap, scores.ap50] == pytest.approx([(51 + 50 * 2 / 3) / 101] * 2)
    assert (scores.precision, scores.recall, scores.hidden_50, scores.hidden_10) == (0.5,) * 4


def test_a_split_box_is_hidden_only_at_the_strict_overlap():
    found = detections([[0, 0, 10, 4], [0, 6, 10, 10]], [0.9, 0.9])
    scores = score_detections([found], [objects([A])])
    assert (scores.recall, scores.hidden_50, scores.hidden_10) == (0, 1, 0)


def test_one_box_finds_one_object_but_hides_neither():
    scores = score_detections([detections([A], [0.9])], [objects([A, [1, 0, 11, 10]])])
    assert (scores.recall, scores.hidden_50) == (0.5, 0)


def test_another_class_or_a_score_at_the_threshold_does_not_count():
    found = detections([A, A], [0.9, 0.5], [1, 0])
    assert score_detections([found], [objects([A])]).hidden_10 == 1
    assert found_again(found, torch.tensor([A, B]), 0.5, 0.5).tolist() == [True, False]
    assert found_again(found, torch.tensor([A]), 0.5, 0.5, label=0).tolist() == [False]


def test_ignored_boxes_are_neither_missed_nor_false_alarms():
    truth = replace(objects([A, B, FAR]), crowd=torch.tensor([False, True, True]))
    scores = score_detections([detections([[21, 1, 24, 4], A], [0.9, 0.8])], [truth])
    assert (scores.objects, scores.precision, scores.recall) == (1, 1, 1)
    assert scores.ap == pytest.approx(1)


def test_nothing_to_divide_by_gives_none():
    blind = score_detections([detections()], [objects([A])])
    assert (blind.precision, blind.recall, blind.ap, blind.hidden_10) == (None, 0, 0, 1)
    empty = score_detections([detections([A], [0.9])], [objects()], label=0)
    assert (empty.precision, empty.pr_curve) == (0, [])
    for scores in empty, score_detections([], []):
        assert {scores.recall, scores.ap, scores.ap50, scores.hidden_50, scores.hidden_10} == {None}


def test_a_busy_scene_is_scored_whole():
    boxes = [[20 * n, 0, 20 * n + 10, 10] for n in range(150)]
    found = detections(boxes, [0.9] * 150)
    assert score_detections([found], [as_truth(found)]).ap == pytest.approx(1)


def test_clean_output_as_truth_keeps_the_sure_boxes():
    truth = as_truth(detections([A, B], [0.4, 0.6], [1, 2]))
    assert (truth.of(1).tolist(), truth.of(2).tolist()) == ([], [B])


def test_half_precision_and_gradients_are_taken():
    found = detections([[0, 0, 500, 500]], [0.9])
    found |= {key: found[key].half().requires_grad_() for key in ("boxes", "scores")}
    assert score_detections([found], [objects([[0, 0, 500, 500]])]).recall == 1
    assert found_again(found, found["boxes"], 0.9, 0.5).all()


def test_a_broken_detector_is_an_error_not_a_hidden_object():
    with pytest.raises(PatchwashError, match="NaN"):
        score_detections([detections([A], [float("nan")])], [objects([A])])
    with pytest.raises(PatchwashError, match="1 images have detections, but 0"):
        score_detections([detections()], [])
