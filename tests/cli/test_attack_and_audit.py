import json
import re
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

from patchwash.audit.presets import PRESETS, Preset
from patchwash.cli.attack_table import ATTACKS, MINIMUM_NORM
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

def other_size():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(5, 3))
"""


@pytest.fixture
def setup(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, "quick", Preset(100, 12, 10, 60, 4, False, 2, 60))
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
        ("lavan", "--patch-size", 8, "--patch-count=4", "--camera", "--steps=5", "--print-size=30"),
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


@pytest.mark.parametrize("method", list(ATTACKS)[5:])
@pytest.mark.parametrize("target", [None, 1])
def test_saved_images_keep_the_budget_and_fool_the_model(cli, setup, tmp_path, method, target):
    settings = {"eps": "8/255", "steps": 10, "queries": 200, "pixels": 4, "source": "net.py:make"}
    arguments = [f"--{name}={settings[name]}" for name in ATTACKS[method] if name in settings]
    arguments += ["--target=bee"] if target and method != "least-likely" else []
    assert cli("attack", method, *arguments, *COMMON).status == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    rows, target = results["images"], results["recipe"]["target"]
    assert any(row["success"] and row["distance"] for row in rows)
    for row in rows:
        saved = np.array(Image.open(tmp_path / "out/images" / row["file"]), int)
        change = saved - np.array(Image.open(tmp_path / "data" / row["source"]))
        found = answer(setup, saved)
        assert row["success"] == (found != row["label"] if target is None else found == target)
        if "eps" in ATTACKS[method]:
            assert np.abs(change).max() == round(row["distance"] * 255) <= 8
        if method in MINIMUM_NORM:
            assert row["success"] == (row["distance"] is not None)
        if "queries" in ATTACKS[method]:
            assert row["queries"] <= 200


def test_images_of_the_target_class_are_no_success(cli, setup, tmp_path):
    result = cli("attack", "one-pixel", "--queries", 1, "--target", "bee", *COMMON)
    assert f"{len(list(tmp_path.glob('data/bee/*')))} are of the target class" in result.out
    assert re.search(r"success +0.0%", result.out)
    assert "not shown to be robust" in result.out


def test_an_onnx_file_with_labels_only_and_a_fixed_batch(cli, setup, tmp_path):
    class Labels(torch.nn.Sequential):
        def forward(self, images):
            return super().forward(images).argmax(1)

    sample = (torch.rand(3, 3, 16, 16),)
    torch.onnx.export(Labels(setup).eval(), sample, "net.onnx", verbose=False)
    options = ("--model", "net.onnx", *COMMON[2:], "--queries", 60, "--limit", 2)
    assert "gives only labels" in cli("attack", "square", *options).err
    for target in range(3):  # one of them is not among the two images
        assert cli("attack", "boundary", *options, "--target", target, "--overwrite").status == 0
        for row in json.loads((tmp_path / "out/results.json").read_text())["images"]:
            assert row["clean_prediction"] == row["label"] and row["success"]
            assert answer(setup, Image.open(tmp_path / "out/images" / row["file"])) == target


def test_a_refused_run_keeps_the_earlier_results(cli, setup, tmp_path):
    assert cli("attack", "fgsm", *COMMON).status == 0
    assert cli("attack", "apgd", "--loss", "odd", *COMMON, "--overwrite").status == 1
    assert len(list(tmp_path.glob("out/images/*.png"))) == 20


def test_layers_are_audited_apart_and_together(cli, setup, tmp_path):
    train = ("train", "adversarial", "--data", "data", "--epochs", 1, "-o", "hard.safetensors")
    assert cli(*train, "--eps", "1/255").status == 0
    layers = ["tvr", "hard.safetensors", "tvr+hard.safetensors"]
    assert cli("audit", *COMMON, "--defense", ",".join(layers), "--limit", 6).status == 0
    defenses = json.loads((tmp_path / "out/report.json").read_text())["defenses"]
    assert list(defenses) == ["none", *layers]
    cleans = [each["clean_untouched"] is not None for each in defenses.values()]
    assert cleans == [False, True, False, True]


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
        (("attack", "transfer"), "needs --source"),
        (("attack", "transfer", "--source", "net.py:other_size"), "other_size fails"),
        (("attack", "pgd", "--eps", 8), "8/255"),
        (("attack", "pgd", "--eps", 0.001), "8-bit"),
        (("attack", "pgd", "--norm", "l0"), "unknown norm"),
        (("attack", "least-likely", "--target", 1), "its own target"),
        (("audit", "--eps", 0.1), "setting of the threats"),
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
    assert cli("audit", *options[:-2], "--threat", "linf", "--overwrite").status == 0
    bare = json.loads((tmp_path / "out/report.json").read_text())["defenses"]["none"]
    assert bare["attacks"]["Square"]["broken"] == 20
