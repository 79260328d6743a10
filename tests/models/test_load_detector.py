import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import patchwash as pw
from patchwash.models.detectors.load_detector import is_detector, load_model
from patchwash.models.detectors.small_detector import SmallDetector
from patchwash.models.detectors.small_detector_net import GridNet
from patchwash.models.model_file import save_classifier
from patchwash.models.user_code import load_attribute

CODE = """
import torch, patchwash as pw
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator

def retinanet():
    backbone = torch.nn.Conv2d(3, 4, 16, 16)
    backbone.out_channels = 4
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    net = detection.RetinaNet(backbone, 2, 32, 64, anchor_generator=anchors)
    net.class_names = ["cat", "person"]
    return net

yolo = pw.YoloDetector(torch.nn.Conv2d(3, 6, 32, 32), ["person"], "v2", anchors=[1, 2])
classifier = torch.nn.Linear(3, 2)
"""
IMAGES = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "own_detectors.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def small(folder):
    detector = SmallDetector("small", ["person"], GridNet("test_resnet", 1).eval(), 64)
    detector.save(folder / "small.safetensors", {})
    return detector


@pytest.mark.parametrize("source", ["own_detectors.py", "own_detectors"])
def test_code_by_name(folder, source):
    name = f"{source}:retinanet"
    assert is_detector(name)
    detector = pw.load_detector(name)
    assert (detector.name, detector.label_of("Person")) == (name, 1)
    assert detector.candidates(IMAGES).boxes.shape == (1, 2 * 4, 4)  # 32 x 48, padded
    assert pw.load_detector(name, 128).candidates(IMAGES).boxes.shape == (1, 8 * 12, 4)
    assert not is_detector(f"{source}:classifier")


def test_a_trained_file(small, folder):
    path = folder / "small.safetensors"
    assert is_detector(path)
    assert_close(pw.load_detector(path)(IMAGES, 0.0), small(IMAGES, 0.0))
    cells = [pw.load_detector(path, s).candidates(IMAGES).boxes.shape[1] for s in (None, 128)]
    assert cells[1] == 4 * cells[0]
    for name in (path, f"own_detectors.py:classifier+{path}"):
        with pytest.raises(pw.PatchwashError, match=r"is an object detector.*load_detector"):
            pw.load_classifier(name)


def test_a_size_leaves_the_users_detector_alone():
    own = pw.YoloDetector(nn.Conv2d(3, 6, 32, 32), ["person"], "v2", anchors=[1, 2], input_size=96)
    assert is_detector(own)
    assert pw.load_detector(own) is own
    assert pw.load_detector(own, 128).candidates(IMAGES).boxes.shape[1] == 4 * 6
    assert own.candidates(IMAGES).boxes.shape[1] == 2 * 3


def test_lists_grey_images_and_modes(small):
    state = {name: value.clone() for name, value in small.net.train().state_dict().items()}
    detector, grey = pw.load_detector(small), IMAGES[0, :1, :50, :30]
    wanted = detector(IMAGES, 0.0) + detector(grey.repeat(1, 3, 1, 1), 0.0)
    assert all(len(each["boxes"]) for each in wanted)
    assert_close(detector([IMAGES[0], grey], 0.0), wanted)
    assert detector([]) == []
    assert all(module.training for module in small.net.modules())
    assert_close(small.net.state_dict(), state, atol=0, rtol=0)


def test_a_module_made_in_inference_mode_has_a_gradient(folder):
    with torch.inference_mode():
        detector = pw.load_detector(load_attribute("own_detectors.py:retinanet"))
    images = IMAGES.clone().requires_grad_()
    assert torch.autograd.grad(detector.candidates(images).score_logits.sum(), images)[0].any()


@pytest.mark.parametrize("size", [0, 31, 256.0, "256", (256, 256)])
def test_a_bad_size_is_refused_before_loading(size):
    with pytest.raises(pw.PatchwashError, match="size must be"):
        pw.load_detector("missing.safetensors", size)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "is not a detector"),
        ("detr-resnet-50", "is not a detector"),
        ("yolov8n.pt", "only weights"),
        ("model.onnx", "ONNX"),
        ("missing.safetensors", "does not exist"),
        ("broken.safetensors", "cannot read"),
        ("bare.safetensors", "only weights"),
        ("classifier.safetensors", "is a classifier.*load_classifier"),
        ("own_detectors.py:classifier+classifier.safetensors", "is a classifier"),
        ("own_detectors.py:yolo+bare.safetensors", "only weights"),
        ("torchvision/ssdlite320_mobilenet_v3_large.V9", "has no weights 'V9'"),
        ("own_detectors.py", "say which attribute"),
        ("own_detectors.py:nothing", "defines no 'nothing'"),
        ("own_detectors.py:classifier", "not a detector.*load_classifier"),
        ("missing.py:model", "does not exist"),
    ],
)
def test_a_bad_name_gets_one_line(folder, name, cause):
    (folder / "broken.safetensors").write_text("cut off")
    save_file({"weight": torch.zeros(1)}, "bare.safetensors")
    save_classifier(nn.Linear(3, 2), "classifier.safetensors")
    with pytest.raises(pw.PatchwashError, match=cause) as caught:
        pw.load_detector(name)
    assert "\n" not in str(caught.value)


def test_what_is_no_detector(folder):
    save_classifier(nn.Linear(3, 2), "classifier.safetensors")
    names = "classifier.safetensors", "small-cnn", "out/model.onnx", "hf-hub:timm/resnet18", folder
    assert not any(is_detector(name) for name in (*names, nn.Linear(3, 2)))


@pytest.mark.parametrize("attribute", ["retinanet", "classifier"])
def test_either_kind_of_model_is_built_once(folder, attribute):
    with (folder / "own_detectors.py").open("a") as code:
        code.write("with open('runs', 'a') as runs: runs.write('x')")
    model = load_model(f"own_detectors.py:{attribute}")
    assert is_detector(model) == (attribute == "retinanet")
    assert (folder / "runs").read_text() == "x"
