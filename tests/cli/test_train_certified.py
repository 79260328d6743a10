import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import patchwash as pw
from patchwash.data.tensor_file import load_tensors
from patchwash.models.model_file import KIND

OWN_CODE = """
import patchwash as pw
from torch import nn
from patchwash.models.classifier import Classifier

def plain():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(72, 2)).eval()

def normalising():
    return Classifier(plain(), mean=[0.5] * 3, std=[0.2] * 3)

def noisy():
    return pw.train.PixelDP(plain(), 9)
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(16):
        (folder := Path("data", str(index % 2))).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (index % 2 * 220 + index,) * 3).save(folder / f"{index}.png")


def train(cli, arguments, output="net.safetensors"):
    result = cli("train", *arguments.split(), "--data", "data", "-o", output, "--batch-size", 4)
    assert result.status == 0, result.err
    return load_tensors(Path(output), KIND)[1]


def certify(cli, arguments):
    result = cli("certify", *f"{arguments} --model net.safetensors --data data -o a.json".split())
    assert result.status == 0, result.err
    return result.out, json.loads(Path("a.json").read_text())


def test_ibp_training_is_certified(cli):
    recipe = train(cli, "ibp --model small-mlp --eps 0.2 --lipschitz 0.01")["recipe"]
    assert recipe["loss"] == "LipschitzLoss(weight=0.01, loss=IbpLoss(eps=0.2, kappa=0.0))"
    assert certify(cli, "ibp --eps 0.2")[1]["accuracy"]["certified"]["value"] == 1


@pytest.mark.parametrize(
    ("arguments", "norm"),
    [("pixel-dp", "l2"), ("pixeldp --noise Laplace --first-layer normalise", "l1")],
)
def test_pixel_dp_training_is_certified(cli, arguments, norm):
    train(cli, f"{arguments} --model small-mlp --std 0.2")
    out, report = certify(cli, "pixel-dp --draws 100")
    assert (report["norm"], report["eps"]) == (norm, 0.2) and "certified at 0.05" in out
    curve = [point["accuracy"]["value"] for point in report["curve"]]
    assert curve == sorted(curve, reverse=True) and (curve[0], curve[-1]) == (1, 0)


def test_training_again_replaces_the_noise(cli):
    train(cli, "pixel-dp --model small-mlp --epochs 1", "first.safetensors")
    info = train(cli, "pixel-dp --model first.safetensors --std 0.5 --first-layer parseval")
    assert info["pixel_dp"]["std"] == 0.5 and info["origin"]["net"] == "small-mlp"
    assert certify(cli, "pixel-dp --draws 20")[1]["noise"]["first_layer"] == "parseval"


@pytest.mark.parametrize("first_layer", [None, "normalise"])
@pytest.mark.parametrize("name", ["plain", "normalising", "noisy"])
def test_a_stored_model_draws_as_it_did(name, first_layer):
    Path("own.py").write_text(OWN_CODE)
    exec(OWN_CODE, code := {})
    model = pw.train.PixelDP(code[name](), 0.3, first_layer=first_layer, shape=(3, 8, 8))
    pw.train.fit(model, "data", epochs=2, output="net.safetensors")
    images, outputs = torch.rand(2, 3, 8, 8), []
    for each in (model, pw.load_classifier(f"own.py:{name}+net.safetensors")):
        torch.manual_seed(0)
        outputs.append(each(images))
    assert outputs[0].equal(outputs[1])


def test_a_model_without_noise_is_refused(cli):
    train(cli, "classifier --model small-mlp --epochs 1")
    result = cli("certify", "pixel-dp", "--model", "net.safetensors", "--data", "data")
    assert result.status and "train pixel-dp" in result.err
