"""A stopped attack resumes to the very files of an unbroken one, and never looks finished."""

import errno
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from patchwash.attacks import checkpoint, files, run
from patchwash.attacks.descent import Descent
from patchwash.attacks.overdrive import Backbones
from patchwash.data.tensor_file import load_tensors
from patchwash.images import to_picture

from ..attacks import blue_blind, toy_detector

MODELS = """
import torch

def linear():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    model[1].weight.data = torch.linspace(0.1, 0.2, 192) * torch.tensor([[-1], [1]])
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    model.class_names = ["<script>alert(1)", "=HYPERLINK(1)"]
    return model

class Noise(torch.nn.Module):
    def forward(self, images):
        return images + 0.05 * torch.randn_like(images)
"""
ON_DATA = "--model net.py:linear --data data"
LAVAN = f"lavan {ON_DATA} --patch-size 4 --steps 1"
UNIVERSAL = f"universal-patch {ON_DATA} --patch-size 4 --steps 6 --batch-size 2"
IN_3D = "--data green.png --size 32 --resolution 32 --batch-size 2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(files, "chunk_size", lambda *_: 2)
    Path("net.py").write_text(MODELS)
    for toys in (blue_blind, toy_detector):
        shutil.copy(toys.__file__, ".")
    to_picture(blue_blind.SCREEN[0]).save("green.png")
    for name in ("data/<script>alert(1)", "data/=HYPERLINK(1)", "photos"):
        Path(name).mkdir(parents=True)
    for n in range(6):
        name = "=HYPERLINK(1)" if n % 2 else "<script>alert(1)"
        Image.new("RGB", (8, 8), (100 + 50 * (n % 2) + n,) * 3).save(f'data/{name}/@"{n},\n.png')
    for n in range(3):
        photo = Image.new("RGB", (60, 60), (25, 25, 25))
        photo.paste((242, 242, 242), (5 + n, 6, 45 + n, 54))
        photo.save(f"photos/{n}.png")


@pytest.fixture
def attack(cli):
    return lambda line, out="out": cli("attack", *line.split(), "-o", out)


@pytest.fixture
def stop(monkeypatch):
    """Raise at the given call of a function. Returns the calls so far."""

    def arrange(owner, name, at, error=KeyboardInterrupt):
        real, calls = getattr(owner, name), []

        def stopping(*arguments, **keywords):
            calls.append(arguments)
            if len(calls) == at:
                raise error
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, stopping)
        return calls

    return arrange


def contents(folder):
    """PDFs hold the time."""
    found = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".pdf")
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def shown():
    return {name: data for name, data in contents("out").items() if not name.startswith(".")}


@pytest.mark.parametrize(
    ("line", "at", "saved"),
    [
        (f"{UNIVERSAL} --defense net.py:Noise --eot-samples 2", 5, 3),
        (f"universal-perturbation {ON_DATA} --steps 6 --batch-size 2", 4, 2),
        # Two stages, of 3 and 2 steps, each after as many of warm-up.
        (
            "tc-ega --model toy_detector.py:toy --data photos --size 32 --patch-size 8 "
            "--batch-size 1 --steps 5 --warm-up 5",
            10,
            5,
        ),
        (
            f"garment --model blue_blind.py:keen {IN_3D} --steps 6 --test-azimuths 1 "
            "--poses standing --builds slim --alpha 999 --warm-up 0",
            5,
            3,
        ),
        (f"eot-3d --model blue_blind.py:channels {IN_3D} --steps 3 --test-views 1", 3, 1),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_a_stopped_training_resumes_to_the_same_files(attack, stop, monkeypatch, line, at, saved):
    monkeypatch.setattr(Backbones, "reached", lambda victim, _: Backbones(victim, [torch.exp]))
    monkeypatch.setattr("patchwash.attacks.fitting.save_panels", lambda *_: None)  # slow
    steps = stop(Descent, "_assess", at)
    assert attack(line).status == 130 and not shown()
    assert "resuming" in attack(line).err
    resumed = len(steps) - at
    assert attack(line, "whole").status == 0
    assert len(steps) - at - resumed == resumed + saved
    assert contents("out") == contents("whole")


def test_finished_images_are_kept_unless_they_changed(attack, stop):
    chunks = stop(files, "_attack_chunk", 3)
    assert attack(LAVAN).status == 130 and not shown()
    assert "other settings" in attack(f"{LAVAN} --seed 1").err
    assert attack(LAVAN, "whole").status == 0
    shutil.copytree("out", "changed")
    assert attack(LAVAN).status == 0 and len(chunks) == 3 + 3 + 1
    assert contents("out") == contents("whole")

    first = json.loads(Path("out/results.json").read_text())["images"][0]["source"]
    Image.open(Path("data", first)).point(lambda value: value + 3).save(Path("data", first))
    for out in ("changed", "afresh"):
        assert attack(f"{LAVAN} --limit 2", out).status == 0
    assert contents("changed") == contents("afresh")


@pytest.mark.parametrize(("owner", "name"), [(run, "write_atomically"), (run, "save_patch")])
def test_a_full_disk_leaves_the_earlier_results_whole(attack, stop, owner, name):
    assert attack(f"fgsm {ON_DATA}").status == 0
    earlier = shown()
    stop(owner, name, 1, OSError(errno.ENOSPC, "No space left on device"))
    failed = attack(f"{LAVAN} --overwrite")
    assert failed.status == 1 and "No space" in failed.err.splitlines()[-1]
    assert shown() == earlier and "earlier results" in attack(LAVAN).err
    assert attack(f"{LAVAN} --overwrite").status == attack(LAVAN, "whole").status == 0
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("at", [2, 9, 14])
def test_a_run_that_stops_while_it_moves_its_files_in_does_not_look_finished(attack, stop, at):
    stop(shutil, "move", at)
    assert attack(LAVAN).status == 130 and shown() and "results.json" not in shown()
    assert attack(LAVAN).status == attack(LAVAN, "whole").status == 0
    assert contents("out") == contents("whole")


def test_a_damaged_checkpoint_is_worked_out_again(attack, stop):
    stop(Descent, "_assess", 5)
    assert attack(UNIVERSAL, "stopped").status == 130 and attack(UNIVERSAL, "whole").status == 0
    (path,) = Path("stopped").rglob("*.safetensors")
    assert load_tensors(path, "a piece of a stopped run")[1]["value"] == 4
    whole, rng = path.read_bytes(), random.Random(0)
    damaged = [b"", whole[:99], whole.replace(b'value\\": 4', b'value\\": 5')]
    for place in (*rng.sample(range(900), 4), *rng.sample(range(len(whole)), 2)):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    for number, content in enumerate(damaged):
        assert content != whole
        path.write_bytes(content)
        out = shutil.copytree("stopped", f"out{number}")
        assert attack(UNIVERSAL, out).status == 0 and contents(out) == contents("whole")


def test_a_damaged_picture_is_found_before_the_training(attack, stop):
    steps = stop(Descent, "_assess", 0)
    for path in Path("data").glob("*/*"):
        whole = path.read_bytes()
        path.write_bytes(whole[:45])
        assert "cannot read" in attack(UNIVERSAL).err.splitlines()[-1] and not steps
        path.write_bytes(whole)


def test_names_with_markup_and_formulas_stay_text(attack):
    assert attack(f"{LAVAN} --target =HYPERLINK(1)").status == 0
    rows = json.loads(Path("out/results.json").read_text())["images"]
    assert {Path("data", row["source"]) for row in rows} == set(Path("data").glob("*/*"))
    assert not set('<=@"') & set("".join(shown()) + Path("out/images/labels.csv").read_text())
    Path("out/images/.DS_Store").touch()
    assert attack(f"{LAVAN} --overwrite").status == 0 and Path("out/images/.DS_Store").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"pgd {ON_DATA} --through bpda", "needs a --defense"),
        (f"{LAVAN} --palette red", "needs a print weight"),
        (f"{LAVAN} --tv-weight inf", "tv_weight must be finite"),
        (f"{LAVAN} --patch-size 100000", "at most 8192"),
        (f"paste {ON_DATA} --patch {10**20}_cat.png", "no model has a class"),
        (f"{LAVAN} --device cuda:99", "cannot use the device"),
        ("tca --model absent --data photos --tv-floor 0.1", "needs a tv_weight"),
        ("thys --model absent.pt --data photos --tv-weight 0", "only weights"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(attack, line, cause):
    Image.new("RGB", (2, 2)).save(f"{10**20}_cat.png")
    refused = attack(line)
    assert refused.status == 1 and cause in refused.err.splitlines()[-1]
    assert not Path("out").exists()
