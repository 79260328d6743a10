"""Each route of `patchwash attack` on another device, where it must also resume."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from PIL import Image

from patchwash.attacks import checkpoint
from patchwash.attacks.descent import Descent
from patchwash.images import to_picture

from ..attacks import blue_blind, toy_detector

ON_DATA = "--model blue_blind.py:channels --data data"
IN_3D = "--data green.png --size 32 --resolution 32 --batch-size 1 --steps 1"


@pytest.fixture
def attack(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("patchwash.attacks.fitting.save_panels", lambda _, picture: None)  # slow
    for toys in (blue_blind, toy_detector):
        shutil.copy(toys.__file__, ".")
    to_picture(blue_blind.SCREEN[0]).save("green.png")
    Image.new("RGB", (4, 4), "blue").save("patch.png")
    Path("photos").mkdir()
    for n in range(3):
        Path(f"data/{n}").mkdir(parents=True)
        colour = tuple(120 + 20 * (channel == n) for channel in range(3))
        Image.new("RGB", (16, 16), colour).save(f"data/{n}/image.png")
        photo = Image.new("RGB", (60, 60), (25, 25, 25))
        photo.paste((242, 242, 242), (5 + n, 6, 45 + n, 54))
        photo.save(f"photos/{n}.png")
    return lambda line, device, out: cli("attack", *line.split(), "--device", device, "-o", out)


def results(out):
    return json.loads(Path(out, "results.json").read_text())


def names(out):
    return {path.relative_to(out) for path in Path(out).rglob("*")}


@pytest.mark.parametrize(
    "line",
    [
        f"pgd {ON_DATA} --eps 0.1 --steps 2 --defense torch.nn:Identity",
        f"deepfool {ON_DATA} --target 1 --steps 9",
        f"boundary {ON_DATA} --target 1 --queries 8",
        f"transfer {ON_DATA} --eps 0.1 --steps 2 --source blue_blind.py:channels",
        f"lavan {ON_DATA} --patch-size 12 --patch-count 2 --steps 1 --print-size 20",
        f"paste {ON_DATA} --patch patch.png",
        f"universal-perturbation {ON_DATA} --steps 1 --batch-size 2",
    ],
    ids=lambda line: line.split()[0],
)
def test_a_classifier_is_attacked_as_on_the_cpu(attack, device, line):
    for each, out in (("cpu", "here"), (device, "there")):
        run = attack(line, each, out)
        assert run.status == 0, run.err
    assert names("there") == names("here")
    for here, there in zip(results("here")["images"], results("there")["images"], strict=True):
        assert there["clean_prediction"] == here["label"] and there["success"] == here["success"]
        assert (there["distance"] == 0) == (here["distance"] == 0)


@pytest.mark.parametrize(
    ("line", "picture"),
    [
        (
            "tca --model toy_detector.py:toy --data photos --size 32 --patch-size 8 --steps 1 "
            "--batch-size 1 --export-size 20 --defense torch.nn:Identity",
            "patch-texture.png",
        ),
        (f"garment --model blue_blind.py:keen {IN_3D} --test-azimuths 1", "texture.png"),
        (f"eot-3d --model blue_blind.py:channels {IN_3D} --test-views 1", "texture-2.png"),
    ],
    ids=["tca", "garment", "eot-3d"],
)
def test_a_pattern_is_trained_and_saved(attack, device, line, picture):
    run = attack(line, device, "out")
    assert run.status == 0, run.err
    assert Image.open(Path("out", picture)).mode == "RGB" and list(Path("out/images").iterdir())
    assert results("out")["recipe"]["steps"] == 1


def test_a_training_stopped_on_the_cpu_resumes_there(attack, device, monkeypatch):
    def stop_once(*arguments):
        steps.append(arguments[1].device)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    real, steps = Descent._assess, []
    monkeypatch.setattr(Descent, "_assess", stop_once)
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_SAVES", 0)
    line = f"universal-patch {ON_DATA} --patch-size 6 --steps 4 --batch-size 2 --target 1"
    assert attack(line, "cpu", "there").status == 130
    assert attack(line, device, "there").status == 0 and steps[3:] == [device] * 3
    assert attack(line, "cpu", "here").status == 0
    here, there = (Image.open(f"{out}/patch.png").tobytes() for out in ("here", "there"))
    assert fmean(abs(a - b) for a, b in zip(here, there, strict=True)) <= 2
