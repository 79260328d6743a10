import json
from dataclasses import asdict

import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.attacks.victim import Victim
from patchwash.audit.manifold import plan_manifold
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.presets import PRESETS
from patchwash.models.fit import load_training_data

AXES = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0))).Q


class Plane(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def encode(self, images):
        return (images.flatten(1) - 0.5) @ self.rows.T

    def decode(self, latents):
        return (0.5 + latents @ self.rows).view(-1, 1, 8, 8)


def plan(normal, vae=None, count=32, wrong=False, norm="l2", eps=0.5, differentiable=True):
    """Images on a plane of 8 dimensions, and a linear model whose boundary has this normal."""
    plane, linear = Plane(AXES[:8]), nn.Linear(64, 2)
    linear.weight.data = 20 * torch.stack([normal, -normal])
    linear.bias.data = -0.5 * linear.weight.data.sum(1) + torch.tensor([2, -2])
    model = nn.Sequential(nn.Flatten(), linear)
    images = plane.decode(0.1 * torch.randn(count, 8, generator=torch.Generator().manual_seed(1)))
    data = load_training_data(model, (images, model(images).argmax(1) ^ int(wrong)))
    settings = torch.device("cpu"), PRESETS["quick"], 0, differentiable, lambda *_: None
    campaign = NormCampaign(data, count, *settings, norm, eps)
    return plan_manifold(campaign, Victim(model), vae or plane)


@pytest.mark.parametrize(
    ("degrees", "verdict"),
    [(30, "closer to it than"), (70, "not clearly different"), (90, "more nearly at right angles")],
)
def test_the_finding_follows_the_angle_of_a_known_boundary(degrees, verdict):
    angle = torch.tensor(float(degrees)).deg2rad()
    study = plan(angle.cos() * AXES[0] + angle.sin() * AXES[8])()
    shortest, _, random, _, real = (float(row[2].rstrip("°")) for row in study.rows)
    assert shortest == pytest.approx(degrees, abs=1)
    assert random == pytest.approx(69.3, abs=3)  # the squared cosine averages 8 / 64
    assert real == 0
    assert verdict in study.finding
    json.dumps(asdict(study), allow_nan=False)


@pytest.mark.parametrize("settings", [{"norm": "l0", "eps": 8}, {"differentiable": False}])
def test_other_audits_have_the_study_too(settings):
    assert plan(AXES[0], **settings)().finding.startswith("Adversarial steps leave")


def test_nothing_is_concluded_from_a_wrong_vae_or_from_no_steps():
    assert "does not describe" in plan(AXES[0], Plane(AXES[8:16]))().finding
    study = plan(AXES[0], wrong=True)()
    assert study.finding.startswith("Too few")
    assert study.rows[0][1:] == [0, None, None]


def test_planning_refuses_what_cannot_work(tmp_path):
    pw.train.save_classifier(pw.train.Vae((1, 6, 6)), path := tmp_path / "vae.safetensors")
    with pytest.raises(pw.PatchwashError, match="N x 1 x 6 x 6"):
        plan(AXES[0], path)
    with pytest.raises(pw.PatchwashError, match="at least 5 images"):
        plan(AXES[0], count=4)
