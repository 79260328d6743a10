"""Cleaning on a device gives what the CPU gives, to within TF32's rounding."""

import copy
import json
import os
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from patchwash import Cleaner
from patchwash.clean.maite import CleanerAugmentation
from patchwash.images import as_float, round_to_8_bits

METHODS = ["learned", "tvr", "lgs"]


def scene(dtype=np.uint8, seed=0):
    random = torch.Generator().manual_seed(seed)
    ground, patch = (torch.rand(1, 3, side, side, generator=random) for side in (3, 24))
    image = functional.interpolate(ground, (128, 160), mode="bilinear")
    image[..., 40:88, 60:108] = functional.interpolate(patch.round(), scale_factor=2)
    pixels = image[0].permute(1, 2, 0).contiguous().numpy()
    return pixels if dtype is np.float32 else (pixels * np.iinfo(dtype).max).astype(dtype)


def assert_alike(there, here, original):
    there, here, original = (np.asarray(each) for each in (there, here, original))
    white = 1 if here.dtype.kind == "f" else np.iinfo(here.dtype).max
    assert there.dtype == here.dtype and (here != original).mean() > 0.03
    assert np.abs(there.astype(float) - here).mean() / white < 0.004


def test_levels_become_the_same_floats_to_the_last_bit(device):
    levels = torch.arange(256, dtype=torch.uint8)
    assert as_float(levels.to(device)).cpu().equal(levels / 255)
    assert round_to_8_bits((levels / 255).to(device)).cpu().equal(levels / 255)


@pytest.mark.parametrize("method", METHODS)
def test_tensors_and_gradients(device, method):
    here = Cleaner(method)
    there = copy.deepcopy(here).to(device)
    images = torch.from_numpy(np.stack([scene(np.float32)] * 2)).permute(0, 3, 1, 2)
    images[1] = 0.5
    moved = images.to(device).requires_grad_()
    cleaned = there(moved)
    assert cleaned.device == device
    assert_alike(cleaned.detach().cpu(), here(images), images)
    mask = here.locate(images)
    assert_alike(there.locate(moved).detach().cpu(), mask, 0)
    assert_alike(there.fill(moved, mask).detach().cpu(), here.fill(images, mask), images)
    (cleaned.mean() + there.score(moved).mean()).backward()
    assert moved.grad.isfinite().all() and moved.grad.any()


@pytest.mark.parametrize(
    ("method", "dtype"), [("learned", np.uint8), *((each, np.uint16) for each in METHODS)]
)
def test_frames_are_cleaned_on_the_cleaners_device(device, method, dtype):
    here, frames, seen = Cleaner(method), [scene(dtype)] * 2, set()
    there = copy.deepcopy(here).to(device)
    there.locator.register_forward_pre_hook(lambda _, given: seen.add(given[0].device))
    assert_alike(list(there.stream(frames))[1].image, list(here.stream(frames))[1].image, frames[1])
    batch = ([frames[0].transpose(2, 0, 1)], None, None)
    assert_alike(*(CleanerAugmentation(each)(batch)[0] for each in (there, here)), batch[0])
    assert seen == {device}


def test_clean_uses_threads_and_never_forks(device, cli, tmp_path, monkeypatch):
    codecs = pytest.importorskip("imagecodecs")
    (source := tmp_path / "in").mkdir()
    scenes = {f"{seed}.png": scene((np.uint8, np.uint16)[seed % 2], seed) for seed in range(4)}
    for name, pixels in scenes.items():
        (source / name).write_bytes(codecs.png_encode(pixels))
    (source / "cut.png").write_bytes((source / "0.png").read_bytes()[:-40])
    cli("clean", source, "-o", tmp_path / "here", "--workers", 1, "--device", "cpu")
    meet, decode = threading.Barrier(2, timeout=60).wait, codecs.png_decode
    monkeypatch.setattr(codecs, "png_decode", lambda data: (meet(), decode(data))[1])  # two at once
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("CUDA does not survive a fork"))
    options = ("--workers", 2, "--json", "--device", device.type)
    result = cli("clean", source, "-o", tmp_path / "there", *options)
    errors = [json.loads(line)["error"] for line in result.out.splitlines()]
    assert sorted(map(str, errors)) == ["None"] * 4 + ["the file is truncated"]
    assert len(list((tmp_path / "there").iterdir())) == 4
    for name, pixels in scenes.items():
        read = (decode((tmp_path / each / name).read_bytes()) for each in ("there", "here"))
        assert_alike(*read, pixels)


def test_clean_takes_video(device, cli, tmp_path):
    av, _ = pytest.importorskip("av", "19"), pytest.importorskip("imagecodecs")
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=160, height=128, pix_fmt="bgr0")
        for _ in range(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(), "rgb24")))
        container.mux(stream.encode(None))
    results = []
    for name in (device.type, "cpu"):
        assert cli("clean", tmp_path / "a.mkv", "-o", tmp_path / name, "--device", name).status == 0
        with av.open(tmp_path / name / "a.mkv") as container:
            results.append([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    assert_alike(*results, scene())


def test_stopping_the_threads_ends_a_video_in_mid_run():
    threads = pytest.importorskip("patchwash.clean.threads")
    ended = []

    def clean(job, on_progress):
        try:
            while job == "endless":
                on_progress(0.5)
        finally:
            ended.append(job)
        return job

    reports = threads.in_threads(deque(["endless", "short", "waiting"]), clean, 2, None, print)
    assert next(reports) == "short"
    reports.close()
    assert ended == ["short", "endless"]


def test_inspect(device, cli, tmp_path):
    pytest.importorskip("imagecodecs"), pytest.importorskip("matplotlib")
    Image.fromarray(scene()).save(source := tmp_path / "a.png")
    result = cli("inspect", source, "-o", tmp_path / "why.png", "--device", device.type)
    assert result.status == 0 and result.out.startswith("1 region")


def test_demo(device, cli, tmp_path, monkeypatch):
    pytest.importorskip("imagecodecs")
    demo = pytest.importorskip("patchwash.audit.demo")
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 224), torch.nn.Flatten())
    model.class_names, model.preprocess = ["a", "b"], lambda _: torch.full((3, 224, 224), 0.5)
    seen = SimpleNamespace()
    model.register_forward_pre_hook(lambda _, given: setattr(seen, "images", given[0]))
    monkeypatch.setattr(demo, "load_classifier", lambda _: model)
    monkeypatch.setattr(demo, "PHOTOS", dict.fromkeys("ab", (list, 80, 80)))
    assert cli("demo", "-o", tmp_path, "--device", device.type).status == 0
    plain, patched, cleaned = seen.images
    assert plain.device == device and (cleaned - plain).norm() < (patched - plain).norm() / 3
    assert cli("demo", "-o", tmp_path).status == 0
    (tmp_path / "demo.png").write_text("mine")
    assert "--overwrite" in cli("demo", "-o", tmp_path).err
    assert (tmp_path / "demo.png").read_text() == "mine"
    assert cli("demo", "-o", tmp_path, "--overwrite").status == 0


def test_export_gives_the_same_graph(device, cli, tmp_path):
    for library in ("onnxscript", "onnxruntime"):
        pytest.importorskip(library)
    for name in (device.type, "cpu"):
        options = ("--method", "tvr", "--filler", "black", "--device", name)
        result = cli("export", "-o", tmp_path / name, *options)
        assert result.status == 0 and f"on {name}" in result.out
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / device.type).read_bytes()
