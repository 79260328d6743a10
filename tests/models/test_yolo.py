import itertools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import patchwash as pw
from patchwash.models.detectors.load_detector import is_detector

NAMES = ["person", "cat"]
ANCHORS = [(1.5, 2.0), (3.0, 1.0)]


class Fixed(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, images):
        self.seen = images
        return self.output


def _random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def _sigmoid(value):
    return 1 / (1 + math.exp(-value))


@pytest.mark.parametrize("layout", ["v2", "v3", "v5"])
def test_grids_follow_the_papers_formulas(layout):
    raw, boxes, scores = 4 * _random(1, 14, 2, 3) - 2, [], []
    for anchor, row, column in itertools.product(range(2), range(2), range(3)):
        x, y, w, h, there, *named = raw[0, 7 * anchor : 7 * anchor + 7, row, column].tolist()
        x, y = (2 * _sigmoid(v) - 0.5 if layout == "v5" else _sigmoid(v) for v in (x, y))
        w, h = ((2 * _sigmoid(v)) ** 2 if layout == "v5" else math.exp(v) for v in (w, h))
        unit = 32 if layout == "v2" else 1
        w, h = w * ANCHORS[anchor][0] * unit, h * ANCHORS[anchor][1] * unit
        x, y = (column + x) * 32, (row + y) * 32
        boxes.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
        softmax = [math.exp(v) / sum(map(math.exp, named)) for v in named]
        scores.append(
            [_sigmoid(there) * v for v in (softmax if unit > 1 else map(_sigmoid, named))]
        )
    for output in raw, [raw.flatten(2)], raw.view(1, 2, 7, 2, 3).permute(0, 1, 3, 4, 2):
        detector = pw.YoloDetector(Fixed(output), NAMES, layout, anchors=ANCHORS, input_size=96)
        found = detector.candidates(_random(1, 3, 128, 192))
        assert_close(found.boxes[0], 2 * torch.tensor(boxes), atol=1e-3, rtol=0)
        assert_close(found.scores[0], torch.tensor(scores))


@pytest.mark.parametrize("layout", ["v8", "v5-decoded"])
def test_letterbox_and_class_wise_nms(layout):
    rows = torch.tensor(
        [
            [32, 32, 20, 10, 1, 0.9, 0.0],
            [33, 32, 20, 10, 1, 0.8, 0.1],  # the same person
            [33, 32, 20, 10, 1, 0.1, 0.7],  # a cat in the same place
            [60, 20, 20, 20, 1, 1.0, 0.0],  # partly outside
            [10, 30, 10, 10, 1, 0.2, 0.2],
        ]
    )[None]
    net = Fixed((rows[..., [0, 1, 2, 3, 5, 6]].mT if layout == "v8" else rows, None))
    detector = pw.YoloDetector(net, NAMES, layout, input_size=64, fit="square")
    (found,) = detector(torch.ones(1, 1, 64, 128))
    assert net.seen.shape == (1, 3, 64, 64)
    assert net.seen[0, 0, :, 0].tolist() == pytest.approx(
        [114 / 255] * 16 + [1] * 32 + [114 / 255] * 16
    )
    assert found["boxes"].tolist() == [[100, 0, 128, 28], [44, 22, 84, 42], [46, 22, 86, 42]]
    assert found["labels"].tolist() == [0, 0, 1]
    assert_close(found["scores"], torch.tensor([1, 0.9, 0.7]))


def test_a_wrong_description_is_refused():
    images, net = _random(1, 3, 64, 64), Fixed(torch.full((1, 6, 9), 3.0))
    for layout, options, cause in [
        ("v3", {}, "needs anchors"),
        ("v3", {"anchors": ANCHORS}, "need 14 channels"),
        ("v3", {"anchors": [ANCHORS, ANCHORS]}, "must return 2 maps"),
        ("v5-decoded", {}, "N x K x 7"),
        ("v8", {}, "holds probabilities"),
    ]:
        with pytest.raises(pw.PatchwashError, match=cause):
            pw.YoloDetector(net, NAMES, layout, **options)(images)


def test_a_users_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, patchwash as pw\n"
        "net = torch.nn.Conv2d(3, 6, 32, 32)\n"
        "model = pw.YoloDetector(net, ['person'], 'v2', anchors=[1, 2])\n"
    )
    name = f"{tmp_path}/mine.py:model"
    assert is_detector(name)
    found = pw.load_detector(name, size=64).candidates(_random(1, 3, 32, 50))
    assert found.boxes.shape == (1, 2 * 4, 4)
    assert_close(found.scores[..., 0], found.objectness)
    with pytest.raises(pw.PatchwashError, match="is an object detector"):
        pw.load_classifier(name)


@pytest.mark.parametrize(("config", "nms"), [("yolov8n.yaml", None), ("yolo26n.yaml", False)])
def test_detections_equal_those_of_ultralytics(config, nms, monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    ultralytics = pytest.importorskip("ultralytics", reason="needs ultralytics, which is AGPL")
    images = (_random(1, 3, 75, 128) * 255).round() / 255
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = ultralytics.YOLO(config)
        for layer in model.model.modules():  # or the signal dies out before the head
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1
                layer.bias.fill_(1)  # or a deep random network blows up rounding errors
        model.model.train()(
            nn.functional.pad(torch.rand(8, 3, 75, 128), (0, 0, 10, 11), value=0.45)
        )
    model.overrides["imgsz"] = 128
    model.model.end2end = nms is False
    detector = pw.load_detector(model)
    (found,) = detector(images, 1e-4)
    pixels = (images[0] * 255).round().byte().flip(0).permute(1, 2, 0).numpy()
    wanted = model.predict(pixels, conf=1e-4, nms=nms, verbose=False)[0].boxes
    assert len(wanted) > 10
    assert_close(found["scores"], wanted.conf, rtol=1e-3, atol=0)
    same_box = (wanted.xyxy[:100, None] - found["boxes"]).abs().amax(2) < 0.05
    assert (same_box & (wanted.cls[:100, None] == found["labels"])).any(1).all()  # ties may swap
    detector = pw.load_detector(model)  # `predict` has fused it, in inference mode
    quick = detector.quick_copy(images, bfloat16=False).candidates
    assert quick != detector.candidates
    found = quick(images.requires_grad_())
    assert torch.autograd.grad(found.score_logits.max() + found.boxes.sum(), images)[0].any()


def test_a_large_batch_goes_through_in_parts_and_in_order(monkeypatch):
    class Brightness(nn.Module):
        def forward(self, images):
            sizes.append(len(images))
            output = torch.tensor([16.0, 16, 8, 8, 0, 0]).repeat(len(images), 1)
            output[:, 4] = images.mean((1, 2, 3))
            return output[..., None]

    monkeypatch.setattr("patchwash.models.detectors.detector.pass_size", lambda _: 2)
    levels, sizes = torch.linspace(0.4, 0.8, 5), []
    detector = pw.YoloDetector(Brightness(), NAMES, "v8", input_size=32)
    found = detector(levels.view(5, 1, 1, 1).expand(5, 3, 32, 32))
    assert_close(torch.cat([each["scores"] for each in found]), levels)
    assert sizes == [2, 2, 1]
