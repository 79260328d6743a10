"""The attacks that look for the smallest change, against closed forms and peers."""

import math
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

from patchwash.attacks.box_lbfgs import lbfgs
from patchwash.attacks.carlini import carlini_wagner
from patchwash.attacks.deep_fool import deepfool
from patchwash.attacks.fast_minimum_norm import fmn
from patchwash.attacks.result import GradientError
from patchwash.attacks.saliency import jsma
from patchwash.errors import PatchwashError
from patchwash.images import round_to_8_bits
from patchwash.threats.ball import size_of

ATTACKS = {
    "lbfgs-l2": lbfgs,
    "jsma-l0": jsma,
    **{f"deepfool-{norm}": partial(deepfool, norm=norm) for norm in ("l2", "linf")},
    **{
        f"{attack.__name__}-{norm}": partial(attack, norm=norm)
        for attack in (carlini_wagner, fmn)
        for norm in ("l2", "linf", "l0")
    },
}
every_attack = pytest.mark.parametrize("name", ATTACKS)
one_of_each_norm = pytest.mark.parametrize("name", ["fmn-l2", "deepfool-linf", "carlini_wagner-l0"])


def norm_of(name):
    return name.split("-")[1]


def run(name, model, images, labels, steps=30, **options):
    return ATTACKS[name](model, images, labels, steps=steps, **options)


@torch.no_grad()
def answers(model, images):
    return model(images).argmax(1)


def linear(weight, leads, images):
    """Class 0, with a logit of 0, leads class k on the first image by leads[k - 1]."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), len(weight) + 1))
    rows = weight.flatten(1)
    model[1].weight.data = torch.cat([torch.zeros_like(rows[:1]), rows])
    model[1].bias.data = torch.cat([torch.zeros(1), -leads - rows @ images[0].flatten()])
    return model


def optimum(weight, lead, image, norm):
    """The least change in [0, 1] that raises weight . image by `lead`."""
    weight, image = weight.double().numpy(), image.double().numpy()
    room, size = np.where(weight > 0, 1 - image, image), np.abs(weight)
    if norm == "l0":
        return np.searchsorted(np.sort((room * size).sum(0).ravel())[::-1].cumsum(), lead) + 1
    pace = size if norm == "l2" else 1
    reach = optimize.brentq(lambda t: (np.minimum(t * pace, room) * size).sum() - lead, 0, 1e6)
    return np.linalg.norm(np.minimum(reach * pace, room).ravel(), 2 if norm == "l2" else np.inf)


def convolutional(seed=0, count=8):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(240, 5)
    )
    model[-1].weight.data *= 20
    images = (
        torch.randint(256, (count, 3, 10, 12), generator=torch.Generator().manual_seed(0)) / 255
    )
    return model.eval(), images, answers(model, images)


@every_attack
@pytest.mark.parametrize(
    ("lead", "scale", "target"), [(12, 1, None), (4, 1e3, 1), (0.05, 1e-2, None)]
)
def test_the_optimum_of_a_linear_model_is_reached_inside_the_box(name, lead, scale, target):
    torch.manual_seed(0)
    weight, images = torch.randn(1, 3, 8, 8), (1.4 * torch.rand(1, 3, 8, 8) - 0.2).clamp(0, 1)
    model = linear(scale * weight, torch.tensor([scale * lead]), images)
    result = run(name, model, images, [0], 60, target=target)
    least = optimum(weight[0], lead, images[0], norm_of(name))
    slack = name == "carlini_wagner-l0" and least > 1  # it freezes pixels greedily
    assert answers(model, result.images) == 1
    assert least <= result.distance.item() <= 1.01 * least + slack


@pytest.mark.parametrize("name", [name for name in ATTACKS if norm_of(name) != "l0"])
def test_the_nearest_class_is_found_although_it_is_not_the_runner_up(name):
    torch.manual_seed(0)
    images, leads = torch.full((1, 1, 8, 8), 0.5), torch.tensor([1, 1.5, 2])
    weight = torch.randn(3, 1, 8, 8) * torch.tensor([1, 1, 4]).view(3, 1, 1, 1)
    result = run(name, linear(weight, leads, images), images, [0], 50)
    least = optimum(weight[2], 2, images[0], norm_of(name))
    assert result.distance.item() == pytest.approx(least, rel=0.01)


@pytest.mark.parametrize("norm", ["l2", "linf", "l0"])
@pytest.mark.parametrize("label", [0, 1], ids=["right", "wrong by too little"])
def test_kappa_is_the_least_lead_of_the_wrong_class(norm, label):
    torch.manual_seed(0)
    weight, images = torch.randn(1, 3, 8, 8), torch.rand(1, 3, 8, 8)
    model = linear(weight, torch.tensor([2.0]), images)
    result = carlini_wagner(model, images, [label], norm=norm, kappa=10, steps=50)
    logits = model(result.images)[0]
    least = optimum(-weight[0] if label else weight[0], 8 if label else 12, images[0], norm)
    assert logits[1 - label] - logits[label] >= 10
    assert least <= result.distance.item() <= 1.01 * least + (norm == "l0")


@every_attack
@pytest.mark.parametrize("targeted", [False, True])
def test_results_hold_one_by_one_and_their_distance_is_true(name, targeted):
    model, images, labels = convolutional()
    target = (labels + 2) % 5 if targeted else None
    result = run(name, model, images, labels, target=target)
    found = torch.cat([answers(model, image[None]) for image in result.images])
    assert result.success.all()
    assert (found == target if targeted else found != labels).all()
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert torch.equal(result.distance, size_of(result.images - images, norm_of(name)))
    if norm_of(name) != "l0":
        short = answers(model, images.lerp(result.images, 0.98))
        assert (short != target if targeted else short == labels).all()


@every_attack
@pytest.mark.parametrize("storage", ["8 bits", torch.float16, torch.bfloat16])
def test_examples_survive_their_storage(name, storage):
    model, images, labels = convolutional()
    if storage != "8 bits":
        model, images = model.to(storage), images.to(storage)
    result = run(name, model, images, labels, 12, eight_bit=storage == "8 bits")
    assert result.images.dtype == images.dtype
    assert result.success.all()
    assert (answers(model, result.images) != labels).all()
    if storage == "8 bits":
        assert torch.equal(round_to_8_bits(result.images), result.images)


@pytest.mark.parametrize(
    ("name", "least"), [("fmn-l2", 1 / 255), ("fmn-linf", 1 / 255), ("jsma-l0", 1)]
)
def test_a_change_far_below_one_level_becomes_one_level(name, least):
    torch.manual_seed(0)
    images = torch.full((1, 1, 8, 8), 100 / 255)
    model = linear(torch.randn(1, 1, 8, 8), torch.tensor([1e-4]), images)
    result = run(name, model, images, [0], eight_bit=True)
    assert result.distance.item() == pytest.approx(least, rel=1e-4)


@every_attack
def test_a_search_in_bfloat16_is_confirmed_in_float32(name, monkeypatch):
    model, images, labels = convolutional()
    exact = run(name, model, images, labels, 20, bfloat16=False)
    monkeypatch.setattr("patchwash.models.quick.search.has_fast_bfloat16", lambda device: True)
    monkeypatch.setattr("patchwash.models.quick.search._LEAST_WEIGHTS", 0)
    types = []
    model[2].register_forward_pre_hook(lambda _, inputs: types.append(inputs[0].dtype))
    result = run(name, model, images, labels, 20)
    assert types.count(torch.bfloat16) > 3  # more than it takes to try the copy out
    assert (answers(model, result.images) != labels).all()
    assert result.distance.mean() <= 1.15 * exact.distance.mean()


@every_attack
def test_wrong_images_are_at_zero_and_unreachable_ones_at_infinity(name):
    model, images, _ = convolutional(count=2)
    model[-1].bias.data[0] += 1e4
    result = run(name, model, images, [0, 1], 10)
    assert torch.equal(result.images, images)
    assert result.success.tolist() == [False, True]
    assert result.distance.tolist() == [math.inf, 0]
    assert result.queries[1] == 1


@every_attack
def test_an_image_on_the_boundary_is_moved_off_it(name):
    images = torch.full((1, 1, 4, 4), 0.5)
    result = run(name, linear(torch.ones(1, 1, 4, 4), torch.zeros(1), images), images, [0], 10)
    assert 0 < result.distance <= (1 if norm_of(name) == "l0" else 1e-3)


@one_of_each_norm
def test_passes_do_not_affect_each_other(name, monkeypatch):
    model, images, labels = convolutional(count=5)
    whole = run(name, model, images, labels)
    monkeypatch.setattr("patchwash.attacks.victim.pass_size", lambda images: 2)
    assert torch.allclose(run(name, model, images, labels).distance, whole.distance, rtol=0.01)


class Apply(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.forward = change


@one_of_each_norm
def test_bpda_passes_a_defence_that_blocks_the_gradient(name):
    model, images, _ = convolutional()
    defense = Apply(lambda images: (images * 15).round() / 15)
    labels = answers(model, defense(images))
    with pytest.raises(GradientError):
        run(name, model, images, labels, 5, defense=defense, through="gradient")
    result = run(name, model, images, labels, defense=defense)
    assert (answers(model, defense(result.images)) != labels).all()


@one_of_each_norm
def test_examples_for_a_random_defence_win_most_fresh_draws(name):
    model, images, labels = convolutional()
    defense = Apply(lambda images: images + 0.03 * torch.randn_like(images))
    result = run(name, model, images, labels, 15, defense=defense)
    wins = torch.stack([answers(model, defense(result.images)) != labels for _ in range(30)])
    assert result.success.all()
    assert wins.float().mean() > 0.85


@every_attack
def test_every_model_of_an_ensemble_is_fooled(name):
    first, images, labels = convolutional()
    second = convolutional(seed=1)[0]
    result = run(name, [first, second], images, labels, 50, target=3)
    assert all((answers(model, result.images) == 3).all() for model in (first, second))


@pytest.mark.parametrize(
    ("name", "peer", "settings"),
    [
        ("deepfool-l2", "L2DeepFoolAttack", {}),
        ("deepfool-linf", "LinfDeepFoolAttack", {}),
        ("fmn-linf", "LInfFMNAttack", {"steps": 50, "max_stepsize": 0.3}),
        ("fmn-l0", "L0FMNAttack", {"steps": 50, "max_stepsize": 10}),
        (
            "carlini_wagner-l2",
            "L2CarliniWagnerAttack",
            {"steps": 60, "binary_search_steps": 4, "initial_const": 0.1},
        ),
    ],
)
def test_distances_are_no_larger_than_foolboxs(name, peer, settings):
    model, images, labels = convolutional()
    with warnings.catch_warnings(action="ignore"):
        foolbox = pytest.importorskip("foolbox")
        attack = getattr(foolbox.attacks, peer)(**settings)
        theirs = attack.run(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels)
    assert (answers(model, theirs) != labels).all()
    distance = size_of((theirs - images).round(decimals=6), norm_of(name))
    assert (run(name, model, images, labels, 50).distance / distance).mean() <= 1.02


@pytest.mark.parametrize(
    ("attack", "options", "cause"),
    [
        (deepfool, {"norm": "l0"}, "unknown norm"),
        (fmn, {"steps": 0}, "steps must be at least 1"),
        (carlini_wagner, {"kappa": -1}, "kappa must be at least 0"),
        (jsma, {"target": 5}, "classes 0..4"),
    ],
)
def test_bad_options_are_named(attack, options, cause):
    with pytest.raises(PatchwashError, match=cause):
        attack(*convolutional(), **options)
