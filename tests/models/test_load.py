import copy
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import fx, nn

from patchwash import PatchwashError, load_classifier
from patchwash.models.classifier import Classifier

PIXELS = np.random.default_rng(0).integers(0, 256, (71, 90, 3), np.uint8)


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def logits_for_pixels(model):
    return model(model.preprocess(PIXELS)[None])


def load_without_a_trace(name, capfd):
    capfd.readouterr()
    state = torch.get_rng_state()
    model = load_classifier(name)
    assert torch.equal(state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")
    assert not any(module.training for module in model.modules())
    return model


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("prefix", ["local-dir:./", ""])
def test_timm(architecture, prefix, capfd):
    if not prefix:
        pytest.importorskip("transformers")
    net = timm.create_model(architecture, num_classes=2).eval()
    nn.init.normal_(net.get_classifier().weight)
    timm.models._hub.save_for_hf(net, "saved", {"label_names": ["a", "b"]}, safe_serialization=True)
    model = load_without_a_trace(f"{prefix}saved", capfd)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    expected = net(transform(Image.fromarray(PIXELS))[None])
    torch.testing.assert_close(logits_for_pixels(model), expected, atol=1e-4, rtol=1e-4)
    assert model.class_names == ["a", "b"]
    grey = torch.rand(2, 1, 50, 70, requires_grad=True)
    torch.testing.assert_close(model(grey), model(grey.repeat(1, 3, 1, 1)))
    assert torch.autograd.grad(model(grey).sum(), grey)[0].any()


def test_tracing_copying_and_casting():
    net = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    model = Classifier(net, mean=(0.1, 0.2, 0.3), std=(0.5, 1, 2), fixed_size=(8, 8), channels=3)
    traced = copy.deepcopy(fx.symbolic_trace(model))
    halved = copy.deepcopy(traced).to(torch.bfloat16, memory_format=torch.channels_last)
    for images in (torch.rand(2, 3, 8, 8), torch.rand(2, 1, 9, 20)):
        assert torch.equal(traced(images), model(images))
        assert (halved(images.bfloat16()) - model(images)).abs().max() < 0.02


def test_torchvision(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    cached = tmp_path / "hub" / "checkpoints" / Path(weights.url).name
    cached.parent.mkdir(parents=True)
    net = torchvision.models.squeezenet1_1().eval()
    torch.save(net.state_dict(), cached)
    model = load_without_a_trace("torchvision/squeezenet1_1", capfd)
    expected = net(weights.transforms()(Image.fromarray(PIXELS))[None])
    torch.testing.assert_close(logits_for_pixels(model), expected)
    assert model.class_names[954] == "banana"

    torch.save(net, cached)
    with pytest.raises(PatchwashError, match="UnpicklingError"):
        load_classifier("torchvision/squeezenet1_1")


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": 32}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        ("MobileViT", {"size": {"shortest_edge": 35}, "crop_size": 32}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}}),
    ],
)
def test_transformers(processor, settings, capfd):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        image_size=32,
        initializer_range=0.3,
        id2label={0: "a", 1: "b"},
    )
    net = transformers.ViTForImageClassification(config).eval()
    theirs = getattr(transformers, f"{processor}ImageProcessor")(**settings)
    net.save_pretrained("saved")
    theirs.save_pretrained("saved")
    model = load_without_a_trace(Path("saved"), capfd)
    expected = net(**theirs(Image.fromarray(PIXELS), return_tensors="pt")).logits
    torch.testing.assert_close(logits_for_pixels(model), expected, atol=1e-4, rtol=1e-4)
    assert model.class_names == ["a", "b"]
    assert model(torch.rand(1, 1, 40, 50)).shape == (1, 2)

    net.vit.save_pretrained("saved")
    with pytest.raises(PatchwashError, match="not a trained image classifier"):
        load_classifier("saved")


def write_onnx(shape, axes):
    """A graph whose logits are the means of the channels."""
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    text = f"""<ir_version: 8, opset_import: ["": 13]>
        means (float[{shape}] x) => (float[{shape.split(",")[0]}, 3] y) {{
            y = ReduceMean<axes = {axes}, keepdims = 0>(x)
        }}"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")


@pytest.mark.parametrize(
    ("shape", "axes", "size"),
    [
        ("N,3,6,8", [2, 3], (6, 8)),
        ("1,3,6,8", [2, 3], (6, 8)),
        ("2,6,8,3", [1, 2], (6, 8)),
        ("N,3,H,W", [2, 3], None),
    ],
)
def test_onnx(shape, axes, size, capfd):
    write_onnx(shape, axes)
    model = copy.deepcopy(load_without_a_trace("net.onnx", capfd))
    images = torch.rand(5, 3, 6, 8, requires_grad=True)
    torch.testing.assert_close(model(images), images.mean((2, 3)))
    torch.testing.assert_close(model(torch.ones(1, 1, 20, 20)), torch.ones(1, 3))
    assert model(images[:0]).shape == (0, 3)
    assert (model.preprocess and model.preprocess.size) == size
    assert not model.differentiable


USER_CODE = """
import random
import torch
from torch import nn

random.seed(1)
torch.manual_seed(1)
print("building")

class Net(nn.Module):
    input_size = (1, 4, 6)
    class_names = {1: "b", 0: "a"}

    def forward(self, images):
        return images.flatten(1)[:, :2]

def build():
    return Net()

def broken():
    raise RuntimeError("no\\nweights")

net = Net()
number = 3
"""


@pytest.mark.parametrize("spec", ["my_nets:Net", "my_nets.py:build", "./my_nets.py:net"])
def test_user_code(spec, capfd):
    Path("my_nets.py").write_text(USER_CODE)
    state = random.getstate(), torch.get_rng_state().tolist()
    model = load_classifier(spec)
    sys.modules.pop("my_nets", None)
    assert state == (random.getstate(), torch.get_rng_state().tolist())
    assert capfd.readouterr().out == ""
    assert model.class_names == ["a", "b"]
    assert model.preprocess(PIXELS).shape == (1, 4, 6)
    torch.testing.assert_close(model(torch.full((1, 3, 9, 9), 0.25)), torch.full((1, 2), 0.25))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet81", "did you mean resnet"),
        ("timm/resnet18.nothing", "timm has no classifier"),
        ("torchvision/resnet81", "did you mean resnet"),
        ("torchvision/resnet18.V9", "IMAGENET1K_V1"),
        ("my_nets.py", "my_nets.py:model"),
        ("my_nets.py:absent", "defines no 'absent'"),
        ("my_nets.py:number", "gives int"),
        ("my_nets.py:broken", "RuntimeError: no weights"),
        ("absent.py:net", "does not exist"),
        ("absent_module:net", "No module named"),
        ("absent.onnx", "does not exist"),
        ("weights.pth", "only weights"),
        ("./absent/folder", "nor a folder"),
    ],
)
def test_bad_names_give_one_line(name, message):
    Path("my_nets.py").write_text(USER_CODE)
    with pytest.raises(PatchwashError, match=message) as error:
        load_classifier(name)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("library", "name", "extra"),
    [("transformers", "some/model", "transformers"), ("onnxruntime", "net.onnx", "onnx")],
)
def test_a_missing_extra_is_named(monkeypatch, library, name, extra):
    Path("net.onnx").touch()
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(PatchwashError, match=rf"patchwash\[{extra}\]"):
        load_classifier(name)


@pytest.mark.parametrize("lazy", [False, True])
def test_lazy_models_and_those_built_in_inference_mode_keep_their_flags(lazy):
    from patchwash.models.frozen import frozen

    with torch.inference_mode(not lazy):
        model = torch.nn.LazyLinear(2) if lazy else torch.nn.Linear(3, 2)
    with frozen(model), torch.no_grad():
        model(torch.ones(1, 3))
    assert model.training and model.weight.requires_grad
