import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.audit import studies
from patchwash.audit.certificates import plan_certificates
from patchwash.certify import noise_radius

CHECK = "certified accuracy is not above attacked accuracy"


@pytest.fixture
def audit(monkeypatch):
    """The study, and each defence's part of the report."""

    def audit(method, model, data, defenses=None, **options):
        def plan(campaign, model, everything, extras):
            return {"certificates": plan_certificates(campaign, everything, method)}

        monkeypatch.setattr(studies, "_plan", plan)
        report = pw.run_audit(model, data, defenses, **options)
        return report["studies"]["certificates"], report["defenses"]

    return audit


@pytest.fixture
def task():
    """A linear model on 4 pixels, and 26 images at known L2 distances from its boundary."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)).eval()
    model[1].weight.data = torch.tensor([[-2.0] * 4, [2.0] * 4])
    model[1].bias.data = torch.tensor([4.0, -4.0])
    labels, distances = torch.arange(26) % 2, torch.linspace(0.03, 0.78, 26)
    images = (0.5 + (labels - 0.5) * distances).view(-1, 1, 1, 1).repeat(1, 1, 2, 2)
    return model, (images, labels)


def status(summary):
    return next(check["status"] for check in summary["checks"] if check["name"] == CHECK)


@pytest.mark.parametrize(
    ("method", "threat", "eps"),
    [("IBP", "linf", 0.1), ("exact", "linf", 0.1), ("lipschitz", "l2", 0.2)],
)
def test_on_a_linear_model_the_curves_meet(audit, task, method, threat, eps):
    study, defenses = audit(method, *task, threat=threat, eps=eps)
    attacked, certified = study["plots"][0]["lines"]
    assert certified["dashed"] and not attacked["dashed"] and len(certified["x"]) == 7
    assert (certified["x"], certified["y"]) == (attacked["x"], attacked["y"])
    assert defenses["none"]["certified_accuracy"]["value"] == pytest.approx(20 / 26)
    assert status(defenses["none"]) == "passed"


def test_a_defence_that_cannot_be_certified_is_named(audit, task):
    others = {"blur": nn.Identity(), "smooth": nn.Sequential(task[0], nn.GELU())}
    study, defenses = audit("ibp", *task, others, threat="linf", eps=0.1, limit=8)
    assert "cannot certify blur, smooth" in study["finding"] and "gelu" in study["method"].lower()
    assert defenses["blur"]["certified_accuracy"] is None and len(study["plots"][0]["lines"]) == 2


@pytest.mark.parametrize("sound", [True, False])
def test_only_an_unsound_noise_certificate_is_broken(audit, task, monkeypatch, sound):
    if not sound:
        monkeypatch.setattr(noise_radius, "sensitivity", lambda *_: 0.3)
    model, data = task
    study, defenses = audit("pixel_dp", pw.train.PixelDP(model, 0.5), data, threat="l2", eps=0.3)
    assert defenses["none"]["certified_accuracy"]["value"] > 0.4
    assert (status(defenses["none"]) == "passed") == sound
    assert ("Do not trust" not in study["finding"]) == sound


@pytest.mark.parametrize(
    ("method", "threat", "message"),
    [
        ("ibp", "l2", "the threat linf"),
        ("ibp", "linf", "(?i)gelu"),
        ("exact", "linf", "(?i)gelu"),
        ("lipschitz", "l2", "(?i)gelu"),
        ("pixel-dp", "l2", "not a PixelDP model"),
        ("crown", "l2", "unknown certificate"),
    ],
)
def test_what_cannot_work_is_refused_before_any_attack(audit, task, method, threat, message):
    model, steps = nn.Sequential(task[0], nn.GELU()), []
    with pytest.raises(pw.PatchwashError, match=message):
        audit(method, model, task[1], threat=threat, on_progress=lambda *now: steps.append(now))
    assert not steps
