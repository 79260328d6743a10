import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection, resnet18
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.resnet import BasicBlock
from torchvision.ops import MultiScaleRoIAlign

import patchwash as pw
from patchwash.models.detectors import torchvision_detector
from patchwash.models.detectors.load_detector import is_detector
from patchwash.models.detectors.proposals import pool

SIDES = {"min_size": 64, "max_size": 128}


def _build(kind):
    if kind == "ssdlite":
        return detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4)
    stages = [nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())]
    stages += [nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), BasicBlock(8, 8)) for _ in range(3)]
    backbone = BackboneWithFPN(nn.Sequential(*stages), {"2": "0", "3": "1"}, [8, 8], 32)
    sizes = (16,), (32,), (64,)
    if kind == "fcos":
        anchors = AnchorGenerator(sizes, ((1.0,),) * 3)
        return detection.FCOS(backbone, 4, anchor_generator=anchors, **SIDES)
    anchors = AnchorGenerator(sizes, ((0.5, 2.0),) * 3)
    if kind == "retinanet":
        return detection.RetinaNet(backbone, 4, anchor_generator=anchors, **SIDES)
    if kind == "ssd":
        backbone.out_channels = [32] * 3
        return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]] * 3), (64, 64), 4)
    return detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        rpn_post_nms_top_n_test=30,
        box_head=TwoMLPHead(32 * 49, 16),
        box_predictor=FastRCNNPredictor(16, 4),
        **SIDES,
    )


@pytest.fixture(params=["rcnn", "retinanet", "fcos", "ssd"])
def net(request):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = _build(request.param).eval()
        for weight in net.parameters():  # so that scores differ and depend on the image
            if weight.ndim > 1:
                nn.init.kaiming_normal_(weight, nonlinearity="linear")
    getattr(net, "roi_heads", net).score_thresh = 0.001
    return net


def _images(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1))


def test_detections_equal_the_librarys_and_are_among_the_candidates(net):
    images, detector = _images(2, 3, 50, 70), pw.load_detector(net)
    wanted, candidates = net(list(images)), detector.candidates(images)
    assert_close(detector(images), wanted, atol=0, rtol=0)
    for want, boxes, scores in zip(wanted, candidates.boxes, candidates.scores, strict=True):
        same = (scores.T[want["labels"]] - want["scores"][:, None]).abs() < 1e-5
        assert len(same) > 5
        assert same.any(1).all()
        assert (boxes[same[0]] - want["boxes"][0]).abs().amax(1).min() < 1e-2
    middle = wanted[0]["scores"][3].item()
    assert len(detector(images, middle)[0]["scores"]) == 3
    assert_close(detector(images), wanted)


def test_a_module_in_training_is_left_as_it_was(net):
    images = _images(2, 3, 64, 96)
    wanted, state = net(list(images)), copy.deepcopy(net.state_dict())
    detector = pw.load_detector(net.train())
    with torch.inference_mode():
        assert_close(detector(images), wanted)
        quick = detector.quick_copy(images.clone(), bfloat16=False).candidates
    assert quick != detector.candidates
    images.requires_grad_()
    exact, fast = (
        torch.autograd.grad(run(images).score_logits.amax((1, 2)).sum(), images)[0]
        for run in (detector.candidates, quick)
    )
    assert torch.cosine_similarity(exact.flatten(), fast.flatten(), 0) > 0.999
    assert all(module.training for module in net.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in net.parameters())
    assert_close(net.state_dict(), state, atol=0, rtol=0)


def test_grey_half_mixed_and_empty_input(net):
    detector, grey = pw.load_detector(net, size=32), _images(1, 1, 40, 60).half()
    wanted = detector(grey.float().repeat(1, 3, 1, 1))
    assert_close(detector([_images(3, 70, 33), grey[0]])[1:], wanted)
    assert wanted[0]["boxes"][:, 2].max() == pytest.approx(60)
    assert detector(grey[:0]) == []
    assert detector.candidates(grey[:0]).score_logits.shape[::2] == (0, 4)
    net.half()
    assert_close(detector(grey)[0]["scores"][0], wanted[0]["scores"][0], atol=0.02, rtol=0)
    assert detector.candidates(grey).boxes.dtype == torch.float32


@pytest.mark.parametrize("net", ["rcnn"], indirect=True)
def test_the_gradient_through_proposals_matches_finite_differences(net):
    detector, images = pw.load_detector(net.double()), _images(1, 3, 64, 64).double()
    step = 1e-7 * (_images(3, 64, 64).flip(0).double() - 0.5)

    def total(images):
        found = detector.candidates(images)
        return found.score_logits[..., 1].sum() + found.boxes.sum() / 10

    gradient = torch.autograd.grad(total(images.requires_grad_()), images)[0]
    change = (total(images + step) - total(images - step)).item() / 2
    assert (gradient * step).sum().item() == pytest.approx(change, rel=1e-4)


@pytest.mark.parametrize("net", ["rcnn"], indirect=True)
def test_no_proposals(net):
    net.rpn.score_thresh, images = 2, _images(2, 3, 64, 64).requires_grad_()
    found = pw.load_detector(net).candidates(images)
    assert found.scores.max() < 1e-9
    assert not torch.autograd.grad(found.score_logits.sum(), images)[0].any()


def test_pooling_equals_roi_align():
    features = {"0": _images(2, 3, 64, 80), "1": _images(2, 3, 32, 40)}
    boxes = (_images(2, 200, 2, 2) * 1.4 - 0.2).clamp(0, 1).sort(2).values
    boxes = (boxes * torch.tensor([320, 256])).flatten(2)
    pooler, images = MultiScaleRoIAlign(["0", "1"], 7, 2), ImageList(None, [(256, 320)] * 2)
    found = pool(pooler, features, boxes, images)
    assert_close(found, pooler(features, list(boxes), images.image_sizes), atol=1e-4, rtol=0)


@pytest.mark.parametrize("net", ["retinanet", "fcos", "ssd"], indirect=True)
def test_of_very_many_anchors_the_best_are_kept(net, monkeypatch):
    detector, images = pw.load_detector(net), _images(2, 3, 64, 64)
    wanted = detector.candidates(images)
    monkeypatch.setattr(torchvision_detector, "_MOST_BOXES", 20)
    best, index = wanted.score_logits.amax(2).topk(20)
    found = detector.candidates(images)
    assert_close(found.score_logits.amax(2), best)
    assert_close(found.boxes, wanted.boxes.take_along_dim(index[..., None], 1))


@pytest.mark.parametrize("net", ["ssdlite"], indirect=True)
def test_a_name_with_weights_for_other_classes(net, tmp_path):
    save_file(net.state_dict(), path := tmp_path / "own.safetensors")
    name, images = f"torchvision/ssdlite320_mobilenet_v3_large+{path}", _images(1, 3, 40, 50)
    assert is_detector(name)
    assert_close(pw.load_detector(name)(images), net(list(images)), atol=0, rtol=0)
    with pytest.raises(pw.PatchwashError, match="only weights"):
        pw.load_detector(path)


def test_the_wrong_kind_is_named():
    assert is_detector("torchvision/fcos_resnet50_fpn.COCO_V1")
    with pytest.raises(pw.PatchwashError, match="is an object detector"):
        pw.load_classifier("torchvision/fcos_resnet50_fpn")
    with pytest.raises(pw.PatchwashError, match="did you mean fcos_resnet50_fpn"):
        pw.load_detector("torchvision/fcos_resnet50")
    with torch.device("meta"):
        module = resnet18()
    for name in ("torchvision/resnet18", "timm/resnet18", "resnet18", module):
        assert not is_detector(name)
        with pytest.raises(pw.PatchwashError, match="load_classifier"):
            pw.load_detector(name)
