import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.attacks import checkpoint
from patchwash.audit import presets
from patchwash.audit.detectors.garments import campaign
from patchwash.audit.detectors.garments.summary import Views, summarise
from patchwash.audit.detectors.garments.verdict import judge
from patchwash.audit.detectors.garments.wardrobe import PLAIN, RANDOM, TRAINED
from patchwash.audit.detectors.outfit import Outfit
from patchwash.audit.intervals import wilson
from patchwash.images import to_picture
from patchwash.scene.panels import plain_texture, save_texture

from ..attacks import blue_blind
from ..attacks.blue_blind import SCREEN, BlueBlind

PHOTOS = torch.cat([SCREEN * (1 - n / 10) for n in range(4)])
TINY = presets.GarmentPreset(4, 2, (3.5, 5.0), 1, 2, 14, 0, 1, 32, thorough=False)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setitem(presets.GARMENT_PRESETS, "quick", TINY)
    monkeypatch.setitem(presets.GARMENT_PRESETS, "standard", replace(TINY, steps=1, repeats=1))


class Bluer(nn.Module):
    """Makes everyone as blue as the best garment would."""

    def forward(self, images):
        return images + (images[:, :1] > 0.02) * torch.tensor([0, 0, 0.5]).view(3, 1, 1)


def test_an_audit_finds_the_weakness_and_a_harmful_defence(tmp_path):
    save_texture(
        tmp_path / "<b>.png", plain_texture(32, (0, 0, 1), (0, 0, 1)), {"method": "garment"}
    )
    to_picture(SCREEN[0]).save(tmp_path / "view.png")
    with pytest.warns(UserWarning, match="1 picture"):
        report = pw.run_audit(
            blue_blind.keen(),
            PHOTOS,
            {"<i>": Bluer()},
            threat="garment",
            patches=tmp_path,
            output=tmp_path / "out",
        )
    bare, defended = report["defenses"].values()
    recalls = {name: row["recall"]["value"] for name, row in bare["attacks"].items()}
    assert recalls[PLAIN] == recalls[RANDOM] == 1
    # All blue is the optimum, though in a dull light it is not blue enough.
    assert recalls[TRAINED] == recalls["ready-made 1: <b>"] < 0.2
    assert "BPDA through <i>" in recalls and bare["outcome"] == "vulnerable"
    assert "does not help against whole garments" in str(report)
    assert "It hurts the detection of a figure in plain clothes" in str(report)
    row = bare["attacks"][PLAIN]
    assert [[each["n"] for each in row[k]] for k in ("by_azimuth", "by_distance")] == [
        [2] * 4,
        [4] * 2,
    ]
    assert not set(report["images"]["names"]) & set(report["settings"]["training_images"])
    assert defended["gallery"][0]["found"] == 0 and report.shortfalls(0.5)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;i&gt;" in page and "<i>" not in page and "1: <b>" not in page


def test_a_stopped_audit_resumes_to_the_same_report_without_training(tmp_path, monkeypatch):
    def audit(**more):
        return pw.run_audit(BlueBlind(0.36), PHOTOS, {}, "standard", threat="garment", **more)

    def stop(done, total, label):
        if label.startswith("Training") and done:
            steps.append(done)
            if steps == [1, 2, 3]:
                raise KeyboardInterrupt
        if label == "Scoring by distance":
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setitem(presets.GARMENT_PRESETS, "standard", replace(TINY, steps=4, repeats=1))
    whole, steps = audit(), []
    for _ in ("in mid-training", "after it"):
        with pytest.raises(KeyboardInterrupt):
            audit(output=tmp_path, on_progress=stop)
    assert steps == [1, 2, 3, 1, 3, 4]
    monkeypatch.setattr(campaign, "garment", None)
    assert audit(output=tmp_path) == whole


def test_the_command_fails_an_inconclusive_audit_and_refuses_mixed_threats(cli, tmp_path):
    for number, photo in enumerate(PHOTOS):
        to_picture(photo).save(tmp_path / f"{number}.png")

    def audit(*more, model="keen", threat="garment"):
        places = "--model", f"{blue_blind.__file__}:{model}", "--data", tmp_path
        chosen = "--threat", threat, "--preset", "standard", "--defense", "none"
        return cli("audit", *places, "-o", tmp_path / "out", *chosen, *more)

    save_texture(tmp_path / "worn.png", plain_texture(32), {"method": "logo-3d"})
    assert "--threat garment" in audit("--patches", tmp_path / "worn.png", threat="patch").err
    assert "--threat patch" in audit("--patches", tmp_path / "0.png").err
    assert "scale is a setting" in audit("--scale", 0.3).err
    assert "nothing to hide" in audit(model="seeing_nothing").err
    run = audit("--fail-under", 10)
    assert run.status == 1 and "none: inconclusive" in run.err
    assert json.loads((tmp_path / "out" / "report.json").read_text())["kind"] == "garment"


def judged(bare, defended, blind=False):
    """From the views found, of 40, in a plain, random, trained and aware garment."""
    makers = {PLAIN: None, RANDOM: None, TRAINED: "none", "aware": "ours"}
    families = "clean", "control", "transfer", "aware"
    garments = [Outfit(n, f, None, makers[n], blind) for n, f in zip(makers, families, strict=True)]
    table = {}
    for name, counts in ("none", bare), ("ours", defended):
        hits = [(np.arange(40) < count).astype(int).reshape(4, 10) for count in counts]
        table[name] = {n: Views(h, h, h[:, None]) for n, h in zip(makers, hits, strict=True)}
    summaries = summarise(table, garments)
    settings = {"views": 40, "distance": 3.5, "size": 32, "images": 2}
    return summaries["ours"], judge(settings, summaries)[1]


@pytest.mark.parametrize(
    ("bare", "defended", "outcome", "words"),
    [
        ((40, 36, 4, 20), (40, 36, 30, 20), "helps", "ours helps against whole garments"),
        ((40, 40, 4, 40), (40, 40, 5, 40), "gives no clear help", "does not help against whole"),
        ((40, 40, 20, 20), (40, 5, 5, 5), "does harm", "hurts the detection of a figure in a rand"),
        ((40, 40, 4, 40), (40, 40, 40, 40), "inconclusive", '"aware" did not clearly beat'),
        ((40, 40, 38, 20), (40, 40, 40, 30), "inconclusive", '"trained garment" did not clearly'),
        ((35, 40, 4, 20), (40, 40, 30, 20), "inconclusive", "only 87.5%"),
        ((40, 35, 4, 20), (40, 40, 30, 20), "inconclusive", '"random garment", where 90%'),
    ],
)
def test_the_verdict(bare, defended, outcome, words):
    summary, said = judged(bare, defended)
    assert summary["outcome"] == outcome and words in said
    assert bool(summary["doubts"]) == (outcome == "inconclusive")
    assert summary["worst_case_recall"]["interval"] == wilson(min(defended), 40)


def test_a_blind_search_is_inconclusive_and_won_back_is_a_share_of_the_loss():
    summary, said = judged((40, 40, 4, 20), (40, 40, 22, 20), blind=True)
    assert summary["outcome"] == "inconclusive" and "no gradient" in said
    assert summary["won_back"]["value"] == 0.5
