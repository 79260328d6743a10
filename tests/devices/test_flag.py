import copy

import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.flag.artifacts import Combined, Uncertainty
from patchwash.flag.files import KINDS

SHAPE = (1, 6, 6)


def case(*middle):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.Tanh(), *middle, nn.Flatten(), nn.Linear(64, 8), nn.Tanh()
    model, images = nn.Sequential(*layers, nn.Linear(8, 3)).eval(), torch.rand(90, *SHAPE)
    model[-1].weight.data *= 20
    model[-1].bias.data -= model(images).mean(0).detach()
    return model, images, model(images).argmax(1)


@torch.no_grad()
def fitted(kind, model, images, labels):
    torch.manual_seed(0)
    flag = KINDS[kind](model, SHAPE)
    with flag.seeded(0):
        flag.learn([(images[:60], labels[:60])])
        if isinstance(flag, Combined):
            flag.weigh(flag.both(flag.see(images[60:])), flag.both(flag.see(images[60:].round())))
        flag.calibrate(images[60:], 0.2)
    return flag


def scores(flag, images):
    with flag.seeded(1):
        return flag.score(images).detach().cpu()


@pytest.mark.parametrize("kind", KINDS)
def test_a_flag_fits_scores_and_loads_as_on_the_cpu(device, kind, tmp_path):
    model, images, labels = case()
    expected = scores(fitted(kind, model, images, labels), images[60:])
    flag = fitted(kind, copy.deepcopy(model).to(device), images.to(device), labels.to(device))
    assert {each.device for each in flag.state_dict().values()} == {device}
    pw.flag.save(flag, path := tmp_path / "flag.safetensors")
    for each in flag, pw.flag.load(path, flag.model), pw.flag.load(path, model):
        there = images[60:].to(each.threshold.device)
        torch.testing.assert_close(scores(each, there), expected, atol=0.1, rtol=0.05)
    assert flag(images[:2]).device == device and flag(images[:0]).shape == (0,)


@pytest.mark.parametrize(("kind", "norm"), [*((kind, "linf") for kind in KINDS), ("pca", "l2")])
def test_evasion_stays_in_its_budget_and_reports_the_truth(device, kind, norm):
    model, images, labels = (each.to(device) for each in case())
    flag, eps = fitted(kind, model, images, labels), {"linf": 0.3, "l2": 1.5}[norm]
    found = pw.flag.evade(flag, images[:3], labels[:3], eps=eps, norm=norm, steps=2)
    assert found.images.device == device and found.distance.max() <= eps + 1e-5
    assert found.fooled.all() and found.success.equal(found.score <= 0)
    leads = model(found.images) - model(found.images).gather(1, labels[:3, None])
    assert (leads.scatter(1, labels[:3, None], -torch.inf).amax(1) > -0.02).all()


def test_inner_dropout_is_repeatable_and_differentiable(device):
    model, images, _ = (each.to(device) for each in case(nn.Dropout(0.3)))
    flag, leaf = Uncertainty(model, SHAPE), images[:2].clone().requires_grad_()
    torch.testing.assert_close(scores(flag, leaf), scores(flag, leaf), atol=1e-3, rtol=0)
    assert torch.autograd.grad(flag.score(leaf).sum(), leaf)[0].any()
