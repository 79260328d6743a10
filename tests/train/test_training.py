import random

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

import patchwash as pw
from patchwash.clean.weights_file import SHIPPED
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.train.inpainter import train_inpainter
from patchwash.train.locator import split_photos
from patchwash.train.photos import Photos, find_photos
from patchwash.train.scenes import Scenes

MODEL = """
from torch import nn
def make():
    return nn.Sequential(nn.Conv2d(3, 4, 5, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("chelsea", "coffee", "rocket"):
        Image.fromarray(getattr(data, name)()[::2, ::2]).save(tmp_path / "photos" / f"{name}.png")
    return tmp_path / "photos"


def test_a_stopped_inpainter_resumes_to_the_same_weights(photos, tmp_path):
    def train(name, stop_at=None, steps=4):
        seen = []

        def on_step(step):
            if step == stop_at:
                raise KeyboardInterrupt
            seen.append(step)

        options = {"batch_size": 2, "features": None, "seed": 0, "on_step": on_step}
        train_inpainter([photos], tmp_path / name, steps=steps, **options)
        return seen

    train("whole")
    with pytest.raises(KeyboardInterrupt):
        train("resumed", stop_at=3)
    with pytest.raises(pw.PatchwashError, match="other settings"):
        train("resumed", steps=5)
    assert train("resumed") == [2, 3, 4]
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["photos", "resumed", "whole"]


def test_a_trained_inpainter_loads_and_fills(cli, photos, tmp_path):
    options = (
        "--steps",
        10,
        "--batch-size",
        2,
        "--features",
        "none",
        "-o",
        tmp_path / "own.safetensors",
    )
    assert cli("train", "inpainter", "--data", photos, *options).status == 0
    image = torch.from_numpy(data.coffee()[::2, ::2].copy()).permute(2, 0, 1) / 255
    mask = torch.zeros(1, 200, 300, dtype=torch.bool)
    mask[:, 60:100, 100:140] = True
    trained = pw.Cleaner(filler_weights=tmp_path / "own.safetensors").fill(image, mask)
    assert not torch.equal(trained, pw.Cleaner(filler="pyramid").fill(image, mask))
    assert (trained - image).norm() < (image * mask).norm() / 2


def test_the_locator_trains_from_photos_alone(cli, photos, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    options = ("--steps", 4, "--pool", 20, "--model", f"{tmp_path}/net.py:make")
    assert (
        cli(
            "train", "locator", "--data", photos, *options, "-o", tmp_path / "own.safetensors"
        ).status
        == 0
    )
    assert (
        pw.Cleaner(weights=tmp_path / "own.safetensors")
        .score(torch.rand(1, 3, 64, 64))
        .isfinite()
        .all()
    )
    assert not list(tmp_path.glob("own.safetensors.*"))


def test_fine_tuning_learns_a_users_own_patch(cli, photos, tmp_path):
    stripes = np.zeros((48, 48, 3), np.uint8)
    stripes[:, :, 2], stripes[::8], stripes[1::8], stripes[2::8] = 200, 255, 255, 255
    Image.fromarray(stripes).save(tmp_path / "patch.png")
    options = ("--fine-tune", "--pool", 0, "--steps", 120, "--patches", tmp_path / "patch.png")
    assert (
        cli(
            "train", "locator", "--data", photos, *options, "-o", tmp_path / "own.safetensors"
        ).status
        == 0
    )
    pixels = data.astronaut()[::2, ::2].copy()
    pixels[30:78, 180:228] = stripes
    before, after = (
        pw.Cleaner(weights=weights).clean_pixels(pixels.copy()).mask[30:78, 180:228].mean() / 255
        for weights in (None, tmp_path / "own.safetensors")
    )
    assert before < 0.1 and after > 0.8


def test_a_damaged_pool_is_made_again(cli, photos, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    (tmp_path / "own.safetensors.pool").write_bytes(b"cut short")
    options = "--steps", 1, "--batch-size", 1, "--pool", 1, "--model", f"{tmp_path}/net.py:make"
    result = cli("train", "locator", "--data", photos, *options, "-o", tmp_path / "own.safetensors")
    assert result.status == 0, result.err


def test_rounds_without_a_pool_load_only_the_model_that_they_attack(cli, photos, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    options = [
        "--fine-tune",
        "--pool",
        "0",
        "--steps",
        "1",
        "--rounds",
        "1",
        "--evaders",
        "1",
        "--batch-size",
        "1",
    ]
    options += "--model", f"{tmp_path}/net.py:make", "--model", "missing.py:make"
    options += "--patches", photos / "coffee.png", "-o", tmp_path / "own.safetensors"
    result = cli("train", "locator", "--data", photos, *options)
    assert result.status == 0, result.err


def test_rounds_need_a_trained_locator(cli, photos, tmp_path):
    options = "--rounds", 2, "-o", tmp_path / "own.safetensors"
    result = cli("train", "locator", "--data", photos, *options)
    assert result.status == 1 and "trained weights" in result.err


def test_a_broken_photo_stops_training_before_it_starts(cli, photos, tmp_path):
    (photos / "empty.jpg").touch()
    result = cli("train", "locator", "--data", photos, "-o", tmp_path / "own.safetensors")
    assert result.status == 1 and "empty.jpg" in result.err


def test_a_scenes_mask_marks_its_patches(photos, monkeypatch):
    from patchwash.train import scenes

    green = Image.new("RGB", (40, 40), (0, 255, 0))
    monkeypatch.setattr(Scenes, "patch", lambda self, rng: (green, 40))
    monkeypatch.setattr(
        Scenes, "background", lambda self, side, rng: Image.new("RGB", (side, side))
    )
    monkeypatch.setattr(scenes, "honest_picture", lambda *_: Image.new("RGB", (9, 9), "red"))
    monkeypatch.setattr(scenes, "_photograph", lambda scene, rng: scene)
    maker, marked = Scenes(Photos(find_photos([photos]), 200), []), 0
    for seed in range(60):
        scene, mask = map(np.asarray, maker.make(96, random.Random(seed)))
        assert (scene[mask == 255, 1] > 100).all() and (scene[mask == 0, 1] < 8).all()
        marked += mask.any()
    assert 25 < marked < 55


def test_photos_are_held_out_by_name(tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(700)]
    training, held_out = split_photos(paths)
    assert sorted(training + held_out) == sorted(paths) and 70 < len(held_out) < 130
    assert set(split_photos(paths[:300])[1]) <= set(held_out)


def test_weights_of_another_kind_or_a_later_format_are_refused(tmp_path, monkeypatch):
    with pytest.raises(pw.PatchwashError, match="holds inpainter weights, not locator weights"):
        pw.Cleaner(weights=SHIPPED / "inpainter.safetensors")
    weights, info = load_tensors(SHIPPED / "locator.safetensors", "locator weights")
    with monkeypatch.context() as patch:
        patch.setattr("patchwash.data.tensor_file.FORMAT_VERSION", 2)
        save_tensors(tmp_path / "later", "locator weights", weights, info)
    with pytest.raises(pw.PatchwashError, match="later patchwash"):
        pw.Cleaner(weights=tmp_path / "later")
