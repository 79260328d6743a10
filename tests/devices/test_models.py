"""Every kind of model gives on a device what it gives on the CPU."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.resnet import BasicBlock

from patchwash.models.classifier import Classifier
from patchwash.models.detectors.detection_metrics import as_truth, found_again, score_detections
from patchwash.models.detectors.hugging_face_detector import HuggingFaceDetector
from patchwash.models.detectors.load_detector import load_detector
from patchwash.models.detectors.small_detector import SmallDetector
from patchwash.models.detectors.small_detector_net import GridNet
from patchwash.models.detectors.yolo import YoloDetector
from patchwash.models.fit import load_data_for
from patchwash.models.hardware import device_of
from patchwash.models.load import load_classifier
from patchwash.models.model_file import save_classifier
from patchwash.models.nets.cloth_decoder import ClothDecoder
from patchwash.models.nets.per_class_vae import PerClassVae
from patchwash.models.nets.pixel_dp import PixelDP
from patchwash.models.nets.small_nets import small_cnn
from patchwash.models.nets.tangent import manifold_angles
from patchwash.models.nets.vae import Vae
from patchwash.models.quick.search import probe_gradient, search_copy
from patchwash.models.random_state import kept_random_state, reseed

LOOSE = {"atol": 2e-2, "rtol": 2e-2, "check_device": False}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield


def _moved(model, device):
    return copy.deepcopy(model).to(device)


def _agreement(first, second):
    return functional.cosine_similarity(first.cpu(), second.cpu(), 0, 1e-30)


def _backbone():
    stem = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), BasicBlock(8, 8)
    return nn.Sequential(*stem, nn.Conv2d(8, 32, 3, 2, 1))


def _classifier(kind):
    if kind == "vaes":
        return PerClassVae((3, 16, 16), 3, hidden=16, steps=1).eval()
    if kind == "small":
        return Classifier(small_cnn((1, 8, 8), 3), fixed_size=(8, 8), channels=1)
    net = nn.Sequential(_backbone(), nn.Flatten(), nn.Linear(512, 64), nn.Linear(64, 3))
    return Classifier(net, mean=[0.4, 0.5, 0.6], std=[0.2] * 3)


@pytest.mark.parametrize("kind", ["residual", "small", "vaes"])
def test_classifiers_and_their_search_copies(device, kind):
    model, images = _classifier(kind), torch.rand(4, 3, 16, 16)
    there, sample = _moved(model, device), images.to(device)
    assert_close(there(sample), model(images), **LOOSE)
    found = probe_gradient(search_copy(there, sample), sample)
    assert found.device == device
    assert _agreement(found, probe_gradient(model, images)) > 0.9


def test_a_classifier_is_built_where_its_net_is(device):
    model = Classifier(small_cnn((3, 8, 8), 2).to(device), mean=[0.5], std=[0.2])
    assert model(torch.rand(2, 3, 8, 8).to(device)).device == device


@pytest.mark.parametrize(
    ("noise", "first_layer"),
    [("gaussian", None), ("laplace", "normalise"), ("gaussian", "parseval")],
)
def test_pixel_dp_draws_the_same_noise(device, noise, first_layer):
    net, images, logits = small_cnn((3, 8, 8), 3, 4, 8), torch.rand(2, 3, 8, 8), []
    for place in (torch.device("cpu"), device):
        model = PixelDP(_moved(net, place), 2, noise, first_layer=first_layer, shape=(3, 8, 8))
        torch.default_generator.manual_seed(1)
        logits.append([model.train(mode)(images.to(place)) for mode in (True, False)])
    assert_close(logits[1], logits[0], **LOOSE)


def test_vaes_and_the_cloth_decoder(device):
    vae, images, changes = Vae((3, 8, 8), 4, 16), torch.rand(2, 3, 8, 8), torch.randn(2, 3, 8, 8)
    angles = manifold_angles(_moved(vae, device), images.to(device), changes.to(device))
    assert angles.device == device
    assert_close(angles, manifold_angles(vae, images, changes), **LOOSE)
    decoder, latents = ClothDecoder(), torch.randn(2, 128)
    assert_close(_moved(decoder, device)(latents.to(device)), decoder(latents), **LOOSE)


def test_a_file_is_written_from_the_device(device, tmp_path):
    model, images = PerClassVae((1, 8, 8), 2, hidden=8), torch.rand(2, 1, 8, 8)
    save_classifier(_moved(model, device), tmp_path / "model.safetensors")
    assert_close(load_classifier(tmp_path / "model.safetensors")(images), model(images))


def test_onnx_answers_where_the_images_are(device, tmp_path):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 3, 8, 8] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    model, images = load_classifier(tmp_path / "net.onnx"), torch.rand(2, 3, 8, 8)
    there = _moved(model, device)
    assert (device_of(model).type, device_of(there)) == ("cpu", device)
    assert_close(there(images.to(device)), images.mean((2, 3)).to(device))


def test_data_is_probed_on_the_models_device_and_stays_on_the_cpu(device):
    labels = torch.arange(24) % 3
    images = torch.eye(3)[labels][:, :, None, None].repeat(1, 1, 4, 4)
    model = Classifier(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), mean=[0.5]).to(device)
    for data in ((images, labels), (images.to(device), labels.to(device))):
        image, label = load_data_for(model, data)[0]
        assert image.is_cpu and image.mean((1, 2)).argmax() == label


@pytest.mark.parametrize("indexed", [True, False])
def test_random_state_is_seeded_and_put_back(device, indexed):
    device = device if indexed else torch.device(device.type)
    draws = []
    for _ in range(2):
        with kept_random_state(device):
            following = torch.rand(2, device=device).tolist()
        with kept_random_state(device):
            reseed(7, device)
            draws.append((torch.rand(2, device=device).tolist(), random.random()))
        assert torch.rand(2, device=device).tolist() == following
    assert draws[0] == draws[1]


def _torchvision(kind):
    backbone, sides = _backbone(), {"min_size": 32, "max_size": 64}
    backbone.out_channels = [32] if kind == "ssd" else 32
    if kind == "ssd":
        boxes = DefaultBoxGenerator([[2]], scales=[0.3, 0.6])
        return detection.ssd.SSD(backbone, boxes, (32, 32), 3)
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    if kind != "rcnn":
        return getattr(detection, kind)(backbone, 3, anchor_generator=anchors, **sides)
    heads = {"box_head": TwoMLPHead(32 * 49, 16), "box_predictor": FastRCNNPredictor(16, 3)}
    return detection.FasterRCNN(backbone, rpn_anchor_generator=anchors, **heads, **sides)


def _hugging_face(family):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "embedding_size": 8}
    layers = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 5}
    layers |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_labels": 2}
    backbone = hf.ResNetConfig(**sizes, out_indices=[2, 3, 4])
    config = getattr(hf, f"{family}Config")(backbone_config=backbone, **layers)
    processor = getattr(hf, f"{family}ImageProcessor")(
        size={"shortest_edge": 64, "longest_edge": 96}, pad_size={"height": 96, "width": 96}
    )
    net = hf.AutoModelForObjectDetection.from_config(config).eval()
    for weight in net.parameters():  # the library starts many layers at zero
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight, nonlinearity="linear")
    return HuggingFaceDetector(net, processor, family)


def _detector(kind):
    if kind == "small":
        return SmallDetector("small", ["a", "b"], GridNet("test_efficientnet", 2).eval(), 64)
    if kind == "yolo":
        net = nn.Sequential(_backbone(), nn.Conv2d(32, 7, 1)).eval()
        return YoloDetector(net, ["a", "b"], "v3", anchors=[(10, 12)], input_size=32)
    if kind.endswith("Detr"):
        return _hugging_face(kind)
    return load_detector(_torchvision(kind).eval())


@pytest.mark.parametrize(
    "kind", ["small", "yolo", "rcnn", "RetinaNet", "FCOS", "ssd", "Detr", "DeformableDetr"]
)
def test_detectors(device, kind):
    detector, images = _detector(kind), torch.rand(1, 3, 32, 40)
    there, sample = _moved(detector, device), images.to(device)

    def best(candidates):
        return lambda batch: candidates(batch).score_logits.logsumexp(1)

    assert_close(best(there.candidates)(sample), best(detector.candidates)(images), **LOOSE)
    quick = probe_gradient(best(there.quick_copy(sample, True).candidates), sample)
    assert _agreement(quick, probe_gradient(best(detector.candidates), images)) > 0.7
    (found,), (wanted,) = there(sample, 1e-4), detector(images, 1e-4)
    assert all(each.device == device for each in found.values())
    assert_close(found["scores"].max(), wanted["scores"].max(), **LOOSE)
    if kind == "small":
        assert there.quick_copy(sample, True).features_of_cutouts(sample)(sample).device == device
        truth = as_truth(found, 1e-4)
        assert found_again(found, truth.boxes, 0.9, 1e-4).all()
        assert score_detections([found], [truth], 1e-4).recall == 1
