import copy
import json

import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.audit import flags, presets
from patchwash.flag.pixels import Blur
from patchwash.images import to_picture

from ..attacks import blue_blind
from ..audit import toy_detector as toy

SHAPE = (3, 16, 16)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    for table, preset in [
        (presets.PRESETS, presets.Preset(6, 3, 1, 2, 2, False, 1, 2)),
        (presets.DETECTOR_PRESETS, presets.DetectorPreset(2, 2, 1, 0, 1, 64, False)),
        (presets.GARMENT_PRESETS, presets.GarmentPreset(2, 1, (5.0,), 1, 2, 1, 0, 1, 32, False)),
    ]:
        monkeypatch.setitem(table, "quick", preset)
    monkeypatch.setattr(flags, "_LONG_STEPS", 0)
    monkeypatch.setattr(flags, "_LEAST_STEPS", 0)


def linear():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
    model[1].weight.data *= 20
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    model.class_names = ["ant", "bee", "cat"]
    return model


def task():
    model, images = linear(), torch.randint(112, 144, (6, *SHAPE)) / 255
    return model, (images, model(images).argmax(1))


def both(device, model, *arguments, **options):
    """The CPU's report, and the device's."""
    there = pw.run_audit(copy.deepcopy(model).to(device), *arguments, **options)
    here = pw.run_audit(model, *arguments, **options)
    assert here["settings"]["device"] == "cpu" != there["settings"]["device"]
    return here, there


def rows(report, measure, *attacks):
    return {
        (name, attack): defense["attacks"][attack][measure]["value"]
        for name, defense in report["defenses"].items()
        for attack in attacks
    }


def test_patches_on_a_classifier(device, tmp_path):
    to_picture(torch.rand(3, 4, 4)).save(tmp_path / "1_patch.png")
    here, there = both(device, *task(), {"tvr": "tvr"}, patch_size=4, patches=tmp_path)
    pasted = "clean", "random patch", "ready-made"
    assert rows(there, "accuracy", *pasted) == rows(here, "accuracy", *pasted)
    assert there["defenses"]["none"]["worst_case_accuracy"]["value"] < 1


@pytest.mark.parametrize("defense", ["learned", "guard", "patchcleanser"])
def test_defences_named_in_an_audit_follow_the_model(device, defense):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, images = nn.Sequential(*layers, nn.Linear(4, 2)), torch.rand(1, 3, 32, 32)
    data = images, model(images).argmax(1)
    only_score = device.type == "pretend"  # attacking these takes half a minute there
    report = pw.run_audit(
        model.to(device), data, {defense: defense}, patch_size=1, already_attacked=only_score
    )
    first, *_ = report["defenses"][defense]["attacks"].values()
    assert first["accuracy"]["value"] == 1


@pytest.mark.parametrize(("threat", "method"), [("l2", "lipschitz"), ("l0", None)])
def test_norms(device, threat, method):
    here, there = both(device, *task(), threat=threat, eps=2, certify=method)
    assert rows(there, "accuracy", "random noise") == rows(here, "accuracy", "random noise")
    for key in ("worst_case_accuracy", "certified_accuracy"):
        ours, theirs = (each["defenses"]["none"][key] or {"value": 0} for each in (here, there))
        assert theirs["value"] == pytest.approx(ours["value"], abs=0.2)


def test_the_command_with_every_study(device, cli, tmp_path):
    model, (images, labels) = task()
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := tmp_path / "data" / model.class_names[label]).mkdir(parents=True, exist_ok=True)
        to_picture(image).save(folder / f"{number}.png")
    flag, name = Blur(model, SHAPE), f"{__name__}:linear"
    flag.calibrate(torch.rand(20, *SHAPE), 0.2)
    pw.flag.save(flag, tmp_path / "flag.safetensors")
    pw.train.save_classifier(pw.train.Vae(SHAPE), tmp_path / "vae.safetensors")
    files = "--flag", tmp_path / "flag.safetensors", "--vae", tmp_path / "vae.safetensors"
    studies = "--transfer", name, "--universal", "--certify", "ibp", "--threat", "linf", *files
    places = "--model", name, "--data", tmp_path / "data", "-o", tmp_path
    result = cli("audit", *places, *studies, "--eps", 0.1, "--device", device)
    assert result.status == 0, result.err
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["studies"]) == 6 and "says nothing" not in result.out
    assert report["defenses"]["none"]["worst_case_accuracy"]["value"] == 0
    assert f"device {report['settings']['device']}" in (tmp_path / "report.html").read_text()


def test_patches_on_a_detector_and_no_reuse_of_the_cpus_work(device, tmp_path):
    to_picture(torch.eye(3)[0].view(3, 1, 1).expand(3, 8, 8)).save(tmp_path / "red.png")
    stages = []

    def audit(detector, **more):
        options = {"patches": tmp_path / "red.png", **more}
        return pw.run_audit(detector, toy.scenes(3), {"tvr": "tvr"}, **options)

    def stop(done, total, label):
        if label == "Scored":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(toy.Toy(), output=tmp_path, on_progress=stop)
    there = audit(toy.Toy().to(device), output=tmp_path, on_progress=lambda *n: stages.append(n))
    assert (0, 1, "Training: trained patch") in stages
    fixed = "clean", "grey patch", "ready-made 1: red"
    assert rows(there, "recall", *fixed) == rows(audit(toy.Toy()), "recall", *fixed)


def test_garments(device):
    photos = torch.cat([blue_blind.SCREEN] * 2)
    here, there = both(device, blue_blind.keen(), photos, {}, threat="garment")
    assert rows(there, "recall", "plain clothes") == rows(here, "recall", "plain clothes")
    assert list(there["patches"]) == list(here["patches"])
