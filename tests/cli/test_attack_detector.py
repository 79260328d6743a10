import json
import os
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from patchwash.attacks.detector_patches import METHODS
from patchwash.attacks.vanish import Vanish
from patchwash.attacks.wearing import Search
from patchwash.cli.attack_routes import ROUTES
from patchwash.data.patch_file import load_patch, load_patches
from patchwash.threats.look import Look
from patchwash.threats.on_boxes import OnBoxes
from patchwash.threats.printed import Printed

TOYS = Path(__file__).parents[1] / "attacks" / "toy_detector.py"
QUICK = ("--size", 48, "--patch-size", 16, "--batch-size", 2)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for n in range(10):
        picture = Image.new("RGB", (100, 80), (25, 25, 25))
        picture.paste((242, 242, 242), (10 + 2 * n, 16, 50 + 2 * n, 64))
        picture.save(folder / f"{n}.png")
    return folder


@pytest.fixture
def attack(cli, photos, tmp_path):
    def run(method, *more, model="toy", steps=15):
        places = ("--model", f"{TOYS}:{model}", "--data", photos, "-o", tmp_path / "out")
        return cli("attack", method, *places, *QUICK, "--steps", steps, *more)

    return run


def results(tmp_path):
    return json.loads((tmp_path / "out" / "results.json").read_text())


def test_help_lists_each_method_and_its_own_options(cli):
    listed = "".join(cli("attack", "--help").out.split())
    assert METHODS.keys() <= ROUTES.keys() and all(method in listed for method in ROUTES)
    thys, tca = cli("attack", "thys", "--help").out, cli("attack", "TCA", "-h").out
    for owner in (Search, Vanish, Look, OnBoxes):
        for name in {field.name for field in fields(owner)} - {"pattern", "on_step", "bfloat16"}:
            assert f"--{name.replace('_', '-')} " in thys
    assert "--eps" not in thys and "--hue" in tca and "--picture" not in tca


def test_a_run_saves_a_wearable_texture_and_its_held_out_figures(attack, tmp_path):
    exports = "--export-size", "50x20", "--print-size", 100
    # At the method's own scale even noise hides the toy's block.
    run = attack("tca", *exports, "--scale", 0.25, "--model", f"{TOYS}:reordered")
    assert run.status == 0 and "2 held-out" in run.out, run.err
    saved, out = results(tmp_path), tmp_path / "out"
    assert saved["clean"] == saved["random"] == {"recall": 1, "hidden_50": 0, "hidden_10": 0}
    assert saved["attacked"] == {"recall": 0, "hidden_50": 1, "hidden_10": 1}
    assert saved["trained_on"] == 8 and saved["objects"][1]["box"] == [12, 16, 52, 64]
    patch = load_patch(out / "patch.png")
    assert Printed.stored(patch).period == (16, 16) and patch.recipe["scale"] == 0.25
    texture = load_patch(out / "patch-texture.png")
    assert texture.colours.equal(patch.colours.repeat(1, 2, 4)[:, :20, :50])
    assert Printed.stored(texture).period is None
    assert (out / "patch.pdf").read_bytes().startswith(b"%PDF")
    assert [Image.open(path).size for path in out.glob("images/*")] == [(48, 48)] * 2
    for folder in (out, tmp_path / "out" / ".."):
        names = {each.name for each in load_patches(folder)} - set("0123456789")  # the photos
        assert names == {"patch", "patch-texture"}


def test_earlier_results_go_only_with_overwrite_and_a_run_that_works(attack, tmp_path):
    assert attack("thys", "--export-size", 40, steps=1).status == 0
    assert "--overwrite" in attack("thys").err
    assert "no sign of robustness" in attack("thys", "--overwrite", model="detached", steps=2).err
    assert results(tmp_path)["recipe"]["steps"] == 1
    assert Image.open(tmp_path / "out" / "patch-texture.png").size == (40, 40)
    assert attack("ega", "--overwrite", steps=1).status == 0
    assert not (tmp_path / "out" / "patch-texture.png").exists()
    assert results(tmp_path)["recipe"]["scale"] == 0.45


@pytest.mark.parametrize("layout", ["coco", "yolo"])
def test_labels_choose_the_objects(attack, photos, tmp_path, layout):
    if layout == "yolo":
        (photos / "classes.txt").write_text("person\ncar\n")
        for n in range(3):
            (photos / f"{n}.txt").write_text(
                f"0 {0.31 + 0.02 * n} 0.5 0.4 0.6\n1 0.5 0.5 0.9 0.9\n"
            )
    else:
        images = [{"id": n, "file_name": f"{n}.png", "width": 100, "height": 80} for n in range(3)]
        boxes = [
            {"id": 2 * n + crowd, "image_id": n, "category_id": 7, "iscrowd": crowd}
            | {"bbox": [11 + 2 * n, 16, 40, 48]}
            for n in range(3)
            for crowd in (0, 1)
        ]
        labels = {
            "images": images,
            "annotations": boxes,
            "categories": [{"id": 7, "name": "person"}],
        }
        (photos / "annotations.json").write_text(json.dumps(labels))
    run = attack("detector-patch", steps=1)
    assert run.status == 0, run.err
    (only,) = results(tmp_path)["objects"]
    assert only["box"] == pytest.approx([11, 16, 51, 64]) and results(tmp_path)["trained_on"] == 2


def test_a_picture_and_measured_folds_and_colours(attack, tmp_path):
    logo = Image.new("RGBA", (60, 30))
    logo.paste((200, 100, 50, 255), (10, 5, 50, 25))
    logo.save(tmp_path / "logo.png")
    (tmp_path / "folds.csv").write_text("x,y,x',y'\n0,0,0,0\n9,0,9,1\n0,9,1,9\n9,9,9,9\n4,4,5,4\n")
    chart = np.random.default_rng(0).integers(0, 256, (20, 3))
    np.savetxt(tmp_path / "inks.csv", np.hstack([chart, chart // 2 + 100]), "%d", ",")
    run = attack(
        "t-shirt",
        *("--picture", tmp_path / "logo.png", "--recolour", 0.1, "--bend", 0, "--no-camera"),
        *("--warp-pairs", tmp_path / "folds.csv", "--printer", tmp_path / "inks.csv"),
        steps=3,
    )
    assert run.status == 0, run.err
    change = np.asarray(Image.open(tmp_path / "out" / "patch.png"), int) - np.asarray(logo, int)
    assert 0 < abs(change[5:25, 10:50]).max() <= 26 and not change[..., 3].any()
    recipe = results(tmp_path)["recipe"]
    assert (recipe["warp"], recipe["printer"], recipe["camera"]["jpeg"]) == (
        "measured",
        "inks.csv",
        None,
    )


def test_a_defence_and_limits_on_colour(attack, tmp_path):
    run = attack("rca", "--defense", "lgs", "--stealth", 1, "--hue", "120,120", steps=2)
    assert run.status == 0, run.err
    red, green, blue = load_patch(tmp_path / "out" / "patch.png").colours
    assert red.equal(blue) and (green > red).any()
    assert results(tmp_path)["recipe"]["defense"] == "lgs"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--class", "tram"], "tram"),
        (["--class", "car"], "finds no 'car'"),
        (["--limit", 1], "needs two"),
        (["--hue", "red"], "two numbers"),
        (["--export-size", "0x9"], "--export-size"),
        (["--step-size", "1e300"], "step_size must be finite"),
        (["--step-size", 0], "step_size must be above 0"),
        (["--warp", "inf"], "strength must lie"),
        (["--scale", 0], "scale must be above 0"),
        (["--blur", -1], "blur must be"),
        (["--patch-size", 100_000], "patch_size must be at most"),
        (["--stealth", 1], "needs a defence"),
        (["--through", "bpda"], "--defense"),
        (["--warp", 0.1, "--warp-pairs", "a.csv"], "choose random folds"),
        (["--printer", "absent.csv"], "no file absent.csv"),
        (["--picture", "absent.png"], "absent.png"),
        (["--model", f"{TOYS}:classifier"], "attack a classifier with universal-patch"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(attack, tmp_path, options, cause):
    run = attack("thys", *options)
    assert run.status == 1 and cause in run.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["attack thys", "attack garment", "attack eot-3d", "audit"])
def test_an_unwritable_output_is_refused_before_the_model_loads(cli, photos, monkeypatch, command):
    command = (*command.split(), "--model", "absent.safetensors", "--data", photos)
    assert "is not a folder" in cli(*command, "-o", photos / "0.png" / "out").err
    monkeypatch.setattr(os, "access", lambda _, mode: not mode & os.W_OK)  # root ignores modes
    assert f"{photos} is read-only" in cli(*command, "-o", photos / "new" / "out").err


def test_a_seed_that_pytorch_cannot_take_is_refused(attack):
    run = attack("thys", "--seed", 2**64)
    assert run.status == 2 and "--seed" in run.err


def test_objects_that_the_detector_never_finds_are_not_called_hidden(attack, photos):
    for n in range(2):
        shutil.copy(photos / "0.png", photos / f"car{n}.png")
        (photos / f"car{n}.txt").write_text("0 0.3 0.5 0.4 0.6\n")
    assert "nothing to hide" in attack("thys", "--class", "car").err


def test_a_detector_is_sent_to_its_own_attacks(cli, photos, tmp_path):
    places = ("--model", f"{TOYS}:toy", "--data", photos, "-o", tmp_path / "out")
    assert (
        "is an object detector: attack it with detector-patch" in cli("attack", "pgd", *places).err
    )
    assert "before its options" in cli("attack", *places, "thys").err
