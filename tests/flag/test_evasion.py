import copy
from dataclasses import replace

import pytest
import torch
from scipy.optimize import linprog
from sklearn.metrics import roc_auc_score
from torch import nn

import patchwash as pw
from patchwash.attacks.batch import Batch
from patchwash.audit.flags import auc, plan_flags
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.presets import PRESETS
from patchwash.flag.adversary import combined_logits, dynamic_step, slopes
from patchwash.flag.files import KINDS
from patchwash.models.fit import load_data_for
from patchwash.threats.ball import Ball


class Linear(pw.flag.Flag):
    def __init__(self, model, weights, gradient=True):
        super().__init__(model, weights.shape)
        self.weights, self.gradient = weights, gradient

    def measure(self, seen):
        images = seen.images if self.gradient else seen.images.detach()
        return ((images - 0.5) * self.weights).sum((1, 2, 3)) + 10 * (not self.gradient)


@pytest.fixture
def linear():
    """A flag whose gradient mostly opposes the model's, so the two must be traded off."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)).requires_grad_(False)
        images, lead = 0.4 + 0.2 * torch.rand(6, 1, 8, 8), model[1].weight[0] - model[1].weight[1]
        model[1].bias.copy_(torch.tensor([0.2 - lead.sum() / 2, 0]))
        return Linear(model, (0.1 * torch.randn(64) - lead).view(1, 8, 8)), images, lead


def test_it_nears_the_optimum_of_a_linear_programme(linear):
    flag, images, lead = linear
    result = pw.flag.evade(flag, images, 0, eps=0.1)
    assert result.fooled.all()
    for image, score in zip(images.split(1), result.score, strict=True):
        gap = -flag.model(image).diff().item()
        best = linprog(
            flag.weights.flatten().numpy(), lead[None].numpy(), [-gap], bounds=(-0.1, 0.1)
        ).fun
        span = 0.2 * flag.weights.abs().sum()
        assert -1e-4 < score - flag.score(image) - best < 0.01 * span


def test_the_dynamic_adversary_mixes_signs(linear):
    flag, images, lead = linear
    here = slopes(flag, images, Batch.checked(images, 0, None))
    expected = 0.7 * lead.sign().view(1, 8, 8) + 0.3 * flag.weights.sign()
    step = dynamic_step(Ball(0.1), here, torch.tensor(0.3))
    torch.testing.assert_close(step, expected.expand_as(step))


def test_the_combined_classifier_is_right_for_negative_logits():
    generator = torch.Generator().manual_seed(0)
    logits, score = torch.randn(200, 4, generator=generator) - 9, torch.linspace(-3, 3, 200)
    expected = torch.where(score > 0, 4, logits.argmax(1))
    assert torch.equal(combined_logits(logits, score).argmax(1), expected)


@pytest.mark.parametrize(
    ("kind", "norm", "eps"), [*((k, "linf", 0.12) for k in KINDS), ("pca", 2, 0.9)]
)
def test_it_keeps_its_budget_and_beats_bim(kind, norm, eps, flags, model, fresh):
    flag, images, labels = flags[kind], fresh[0][:6], fresh[1][:6]
    result = pw.flag.evade(flag, images, labels, eps=eps, norm=norm, steps=10)
    static = pw.attacks.bim(model, images, labels, eps=eps, norm=norm, early_stop=False)
    assert (result.distance <= eps).all() and static.success.all() and result.fooled.all()
    assert (model(result.images).argmax(1) != labels).all()
    assert torch.equal(result.success, result.score <= 0)
    with flag.seeded(0):
        assert result.score.mean() < flag.score(static.images).mean()


def test_a_seed_fixes_the_attack_on_a_random_flag(flags, fresh):
    once, again = (
        pw.flag.evade(flags["combined"], fresh[0][:2], fresh[1][:2], eps=0.1, steps=2) for _ in "12"
    )
    assert torch.equal(once.images, again.images) and torch.equal(once.score, again.score)


def test_auc_agrees_with_scikit_learn_despite_ties():
    scores = torch.randint(8, (90,), generator=torch.Generator().manual_seed(0)).float()
    scores[50:] += 2
    expected = roc_auc_score(torch.arange(90) >= 50, scores)
    assert auc(scores[:50], scores[50:]) == pytest.approx(expected)


def campaign_for(model, data, count=12):
    images, device = load_data_for(model, data, check_accuracy=False), torch.device("cpu")
    return NormCampaign(
        images, count, device, PRESETS["quick"], 0, True, lambda *_: 0, "linf", 0.12
    )


def test_the_study_shows_both_attacks_and_counts_only_turned_images(flags, model, fresh, tmp_path):
    images, labels = fresh[0][:12], fresh[1][:12].clone()
    labels[:2] = (labels[:2] + 1) % 3
    pw.flag.save(flags["subnetwork"], path := tmp_path / "flag.safetensors")
    study = plan_flags(campaign_for(model, (images, labels)), model, {"ours": path})()
    static, adaptive = study.rows
    assert static[:3] == ["ours", "static BIM", 10] and adaptive[2] == 10
    assert float(static[3]) > 0.95 and float(adaptive[3]) < float(static[3])
    assert adaptive[6]["value"] > static[6]["value"] and adaptive[3] in study.finding
    assert [[line.name for line in plot.lines] for plot in study.plots] == [["ours", "chance"]] * 2


def test_a_flag_without_a_gradient_gets_no_credit(model, fresh):
    flag = Linear(model, torch.ones(1, 8, 8), gradient=False)
    with pytest.raises(pw.attacks.GradientError):
        pw.flag.evade(flag, fresh[0][:2], fresh[1][:2], eps=0.12, steps=2)
    study = plan_flags(campaign_for(model, fresh, 3), model, {"blind": flag})()
    assert study.rows[1][3] is None and study.rows[1][6]["value"] == 1
    assert "no gradient on 3 images" in study.finding


def test_planning_refuses_what_cannot_work(flags, model, fresh):
    campaign, other = campaign_for(model, fresh), copy.deepcopy(model)
    other[0].bias.data += 1
    for changes, net, flag, message in [
        ({"norm": "l0"}, model, flags["pca"], "not l0"),
        ({"differentiable": False}, model, flags["pca"], "gradient"),
        ({}, other, flags["pca"], "other weights"),
        ({}, model, "missing.safetensors", "cannot read a flag"),
        ({}, model, model, "must be a flag"),
    ]:
        with pytest.raises(pw.PatchwashError, match=message):
            plan_flags(replace(campaign, **changes), net, {"flag": flag})
