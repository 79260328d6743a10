import errno
import json
import random
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.attacks import checkpoint
from patchwash.audit import flags
from patchwash.audit.presets import DETECTOR_PRESETS, PRESETS, DetectorPreset, Preset
from patchwash.data.journal import Journal
from patchwash.flag.pixels import Blur

from .toy_detector import Toy, scenes

NAMES = r"_$\frac$ <img src=x> {{ 7 * 7 }} 防御" + "\udcff" + "long " * 60


@pytest.fixture(autouse=True)
def shortest_presets(short_preset, monkeypatch):
    monkeypatch.setitem(PRESETS, "quick", Preset(8, 3, 2, 4, 2, False, 1, 4))
    monkeypatch.setitem(DETECTOR_PRESETS, "quick", DetectorPreset(2, 2, 2, 0, 1, 64, False))


class NaN(nn.Module):
    """For any image with a pixel beyond this."""

    def __init__(self, limit=-1):
        super().__init__()
        self.limit = limit

    def forward(self, images):
        return images.where(images.amax((1, 2, 3), True) <= self.limit, torch.nan)


def mutations(content, count=150):
    rng = random.Random(0)
    yield from (b"", b"null", b"[]", b"[1, 2]", b"{}", b"\xff\xfe\x00", bytes(len(content)))
    for _ in range(count):
        at = rng.randrange(len(content))
        flipped = bytes([content[at] ^ 1 << rng.randrange(8)])
        yield content[:at] + rng.choice([b"", flipped + content[at + 1 :], content[at // 2 :]])


@pytest.mark.parametrize("kind", ["value", "tensors"])
def test_a_damaged_piece_of_the_journal_is_computed_again(tmp_path, kind):
    truth = {"ranks": [0, 17, 0.25]}
    piece = truth if kind == "value" else {"ranks": torch.tensor(truth["ranks"])}
    recall = getattr(Journal(tmp_path), kind)
    recall("key", lambda: piece)
    (path,) = tmp_path.iterdir()
    for damaged in mutations(path.read_bytes()):
        path.write_bytes(damaged)
        assert {name: list(each) for name, each in recall("key", lambda: piece).items()} == truth
    assert list(recall("key", None)) == ["ranks"]


@pytest.mark.parametrize("victim", ["report.json", "report.html"])
def test_a_full_disk_keeps_the_old_report_and_the_work(task, tmp_path, monkeypatch, victim):
    old = {"report.json": "old data", "report.html": "old page"}
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    write, start = Path.write_bytes, {"report.json": b"{", "report.html": b"<"}[victim]

    def fill_up(path, content):
        if path.parent == tmp_path and content.startswith(start):
            write(path, content[:9])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match=victim):
        pw.run_audit(*task, threat="l2", output=tmp_path)
    assert {p.name: p.read_text() for p in tmp_path.iterdir() if p.is_file()} == old
    assert list(tmp_path.glob(".patchwash-progress/*.safetensors"))


def test_any_name_stays_text_in_the_page_and_its_legends(tmp_path):
    with warnings.catch_warnings(action="error"):  # such as Matplotlib's, of glyphs or of room
        pw.run_audit(Toy(), scenes(4), {NAMES: nn.Identity()}, output=tmp_path)
    assert NAMES in json.loads((tmp_path / "report.json").read_text())["defenses"]
    page = (tmp_path / "report.html").read_text()
    assert "<img src=x>" not in page
    legend = re.findall(r'<p class="legend">(.*?)</p>', page, re.S)[1]
    assert r"_$\frac$ &lt;img src=x&gt; {{ 7 * 7 }} 防御" in legend


def test_nan_before_any_attack_is_refused(task):
    for model, data, defenses, subject in [
        (*task, {"odd": NaN()}, "defence 'odd'"),
        (nn.Sequential(NaN(), task[0]), task[1], {}, "the model"),
        (Toy(), scenes(4), {"odd": NaN()}, "defence 'odd'"),
        (Toy(gain=torch.nan), scenes(4), {}, "the detector"),
    ]:
        with pytest.raises(pw.PatchwashError, match=f"{subject} returns NaN"):
            pw.run_audit(model, data, defenses)


@pytest.mark.parametrize("settings", [{"patch_size": 6}, {"threat": "linf", "eps": 0.2}])
def test_nan_under_attack_is_never_a_right_answer(task, settings):
    report = pw.run_audit(nn.Sequential(NaN(0.57), task[0]), task[1], {}, **settings)
    bare = json.loads(json.dumps(report, allow_nan=False))["defenses"]["none"]
    assert (bare["clean_accuracy"]["value"], bare["worst_case_accuracy"]["value"]) == (1, 0)


def test_the_attack_on_a_flag_resumes(task, monkeypatch, tmp_path):
    model, data = task
    flag = Blur(model, (3, 16, 16))
    flag.calibrate(data[0], 0.2)
    monkeypatch.setattr(flags, "_LONG_STEPS", 0)
    monkeypatch.setattr(flags, "_LEAST_STEPS", 0)

    def audit(**more):
        return pw.run_audit(model, data, threat="linf", flags={"blur": flag}, **more)["studies"]

    def stop(done, total, label):
        if label == "Studied flags":
            raise KeyboardInterrupt

    whole = audit()
    with pytest.raises(KeyboardInterrupt):
        audit(output=tmp_path, on_progress=stop)
    monkeypatch.setattr(flags, "evade", None)
    assert audit(output=tmp_path) == whole


class Noise(nn.Module):
    def forward(self, images):
        return (images + 0.02 * torch.randn_like(images)).clamp(0, 1)


@pytest.mark.parametrize("subject", ["classifier", "detector"])
def test_a_patch_resumes_in_mid_training(task, subject, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setitem(PRESETS, "quick", replace(PRESETS["quick"], universal_steps=6))
    monkeypatch.setitem(DETECTOR_PRESETS, "quick", replace(DETECTOR_PRESETS["quick"], steps=6))
    given = task if subject == "classifier" else (Toy(), scenes(4))

    def audit(stop_at=None, **more):
        steps = []

        def note(done, total, label):
            if done and "noise" in label and label.startswith(("A patch", "Training")):
                steps.append(done)
                if done == stop_at:
                    raise KeyboardInterrupt

        report = pw.run_audit(*given, {"noise": Noise()}, on_progress=note, **more)
        for defense in report["defenses"].values():
            defense.pop("seconds_per_image", None)
        return report, steps

    whole, steps = audit()
    assert steps == [1, 2, 3, 4, 5, 6]
    with pytest.raises(KeyboardInterrupt):
        audit(5, output=tmp_path)
    assert audit(output=tmp_path) == (whole, [1, 5, 6])
