import json
import re
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

from patchwash.audit.presets import PRESETS, Preset
from patchwash.data.patch_file import load_patch

MODEL = """
import torch

def make():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
    model[1].weight.data *= 20
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    model.class_names = ["ant", "bee", "cat"]
    return model
"""


@pytest.fixture
def setup(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, "quick", Preset(100, 12, 10, 60, 4, thorough=False))
    (tmp_path / "net.py").write_text(MODEL)
    model = runpy.run_path("net.py")["make"]()
    for number, pixels in enumerate(np.random.default_rng(0).integers(112, 144, (20, 16, 16, 3))):
        folder = tmp_path / "data" / model.class_names[answer(model, pixels)]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return model


def answer(model, pixels):
    return int(model(torch.from_numpy(np.array(pixels)).permute(2, 0, 1)[None] / 255).argmax())


COMMON = ("--model", "net.py:make", "--data", "data", "-o", "out")


@pytest.mark.parametrize(
    "arguments",
    [
        ("lavan", "--patch-size", 8, "--shape", "round", "--target", "bee"),
        ("lavan", "--patch-size", 8, "--patches", 4, "--camera", "--steps", 5, "--print-size", 30),
        ("universal_patch", "--patch-size", 8, "--steps", 5, "--defense", "tvr", "--stealth", 1),
        ("patch-search", "--patch-size", 6, "--queries", 20),
        ("eot-image", "--eps", "8/255", "--steps", 3, "--limit", 4),
    ],
)
def test_results_describe_the_saved_images(cli, setup, tmp_path, arguments):
    assert cli("attack", *arguments, *COMMON).status == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    target = results["recipe"]["target"]
    assert results["images"]
    for row in results["images"]:
        found = answer(setup, Image.open(tmp_path / "out/images" / row["file"]))
        assert row["prediction"] == found
        assert row["success"] == (found != row["label"] if target is None else found == target)


def test_a_patch_keeps_its_shape_and_recipe_and_prints_at_its_size(cli, setup, tmp_path):
    options = ("--patch-size", 12, "--shape", "round", "--target", 2, "--print-size", 50.8)
    result = cli("attack", "universal-patch", *options, "--steps", 5, *COMMON)
    assert "4 held-out images" in result.out
    patch = load_patch(tmp_path / "out/patch.png")
    assert (patch.target, patch.recipe["steps"], patch.recipe["format_version"]) == (2, 5, 1)
    assert (patch.outline[0, 0], patch.outline[6, 6]) == (0, 1)
    pdf = (tmp_path / "out/patch.pdf").read_bytes()
    page_height = float(re.search(rb"/MediaBox \[ 0 0 \S+ (\S+)", pdf)[1])
    assert page_height == pytest.approx(144 + 30 / 25.4 * 72)
    assert cli("attack", "paste", "--patch", "out/patch.png", *COMMON[:-1], "again").status == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("attack", "magic"), "unknown attack"),
        (("attack", "lavan", "--eps", "0.1"), "--eps is not an option"),
        (("attack", "lavan"), "does not fit"),
        (("attack", "lavan", "--patch-size", 4, "--target", 9), "classes 0..2"),
        (("attack", "lavan", "--patch-size", 4, "--stealth", 1), "needs a defence"),
        (("attack", "paste"), "needs --patch"),
        (("audit", "--defense", "magic"), "unknown defence"),
        (("audit", "--target", "dog"), "not one of the model's"),
        (("audit", "--patches", "nowhere"), "nowhere"),
    ],
)
def test_mistakes_get_one_line(cli, setup, arguments, cause):
    result = cli(*arguments, *COMMON)
    assert result.status == 1
    assert cause in result.err.splitlines()[-1]


def test_attack_replaces_only_its_own_results(cli, setup, tmp_path):
    run = ("attack", "lavan", "--patch-size", 4, "--steps", 1, *COMMON)
    assert cli(*run).status == 0
    assert "--overwrite" in cli(*run).err
    assert "holds inputs" in cli(*run, "--data", "out/images", "--overwrite").err
    assert cli(*run, "--overwrite", "--limit", 2).status == 0
    assert len(list(tmp_path.glob("out/images/*.png"))) == 2
    (tmp_path / "out/images/mine.png").touch()
    assert "files of yours" in cli(*run, "--overwrite").err


def test_audit_gates_and_does_not_overwrite(cli, setup, tmp_path):
    options = ("audit", *COMMON, "--defense", "none", "--patch-size", 8, "--limit", 6)
    result = cli(*options, "--fail-under", 50)
    assert result.status == 1 and "is under 50.0%" in result.err
    assert json.loads((tmp_path / "out/report.json").read_text())["settings"]["images"] == 6
    assert "--overwrite" in cli(*options).err
    assert cli(*options, "--overwrite", "--fail-under", 0).status == 0


def test_an_onnx_file_is_audited_as_a_black_box(cli, setup, tmp_path):
    torch.onnx.export(setup.eval(), (torch.rand(1, 3, 16, 16),), "net.onnx", verbose=False)
    options = ("--model", "net.onnx", *COMMON[2:], "--patch-size", 8)
    assert "needs gradients" in cli("attack", "lavan", *options).err
    result = cli("audit", *options, "--defense", "none", "--fail-under", 0.001)
    assert "black box" in result.out and result.status == 1
    bare = json.loads((tmp_path / "out/report.json").read_text())["defenses"]["none"]
    assert bare["attacks"]["random search"]["tried"] == 20
    assert bare["worst_case_accuracy"]["value"] < 0.2
