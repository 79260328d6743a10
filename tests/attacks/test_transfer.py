"""Transfer, substitutes, and the measurements of both."""

import math

import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.attacks.substitute_training import train_substitute
from patchwash.attacks.transferability import ENSEMBLE, kappa_curve, transfer_matrix
from patchwash.attacks.transferred import substitute, transfer

SHAPE = (1, 4, 4)


def linear(weight, bias=0.0):
    """Class 1 where the weighted difference from mid-grey exceeds `bias`."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    model[1].weight.data = torch.stack([torch.zeros(16), weight])
    model[1].bias.data = torch.tensor([bias, -0.5 * weight.sum()])
    return model


def make_case(count=60):
    torch.manual_seed(0)
    weights = torch.randn(16) + 0.6 * torch.randn(3, 16)
    images = 0.3 + 0.4 * torch.rand(count, *SHAPE)
    return weights, images, linear(weights[0])(images).argmax(1)


def fooled_in_closed_form(source, weight, images, labels, eps):
    """And the images that both get right."""
    towards = (1 - 2 * labels)[:, None]
    centred = images.flatten(1) - 0.5
    right = ((centred @ source > 0) == labels) & ((centred @ weight > 0) == labels)
    return ((centred + eps * towards * source.sign()) @ weight > 0) != labels, right


class LabelsOnly:
    def __init__(self, model):
        self.model, self.seen = model, []

    def __call__(self, images):
        self.seen += images
        return self.model(images).argmax(1).numpy()


def test_transfer_between_linear_models_has_a_closed_form_and_costs_one_query():
    weights, images, labels = make_case()
    model = LabelsOnly(linear(weights[0]))
    result = transfer(model, images, labels, source=linear(weights[1]), eps=0.03)
    expected = fooled_in_closed_form(weights[1], weights[0], images, labels, 0.03)[0]
    assert torch.equal(result.success, expected) and 0 < expected.sum() < len(images)
    assert result.queries.sum() == len(model.seen) == len(images)


def test_an_ensemble_transfers_where_each_member_knows_half():
    images, halves = torch.full((1, *SHAPE), 0.5), torch.eye(2).repeat_interleave(8, 1)
    sources = [linear(3 * half - 1, 5) for half in halves]
    model = linear(torch.ones(16), 1.5)
    assert not transfer(model, images, 0, source=sources[0], eps=0.1).success.any()
    assert transfer(model, images, 0, source=sources, eps=0.1).success.all()


def test_a_source_without_a_gradient_is_no_sign_of_robustness():
    images = torch.full((2, *SHAPE), 0.5)
    with pytest.raises(pw.attacks.GradientError):
        transfer(linear(torch.ones(16), 9), images, 0, source=linear(torch.zeros(16), 2), eps=0.1)


@pytest.mark.parametrize(("queries", "rounds"), [(12, None), (20, 3), (23, 9), (150, 1)])
def test_a_substitute_costs_exactly_its_queries_and_repeats_none(queries, rounds):
    weights, images, _ = make_case(20)
    oracle = LabelsOnly(linear(weights[0]))
    given = linear(weights[1])
    train_substitute(oracle, images, queries=queries, rounds=rounds, architecture=given)
    assert len(oracle.seen) == queries
    assert len(torch.stack(oracle.seen).unique(dim=0)) >= 0.9 * queries
    assert torch.equal(given[1].weight[1], weights[1])


def test_augmentation_teaches_a_substitute_more_than_its_seeds():
    torch.manual_seed(0)
    model, images = linear(torch.randn(16)), torch.rand(500, *SHAPE)
    oracle, labels = LabelsOnly(model), model(images).argmax(1)
    few, many = (train_substitute(oracle, images[:10], queries=n, epochs=10) for n in (10, 600))
    few, many = ((net(images).argmax(1) == labels).float().mean() for net in (few, many))
    assert many > few + 0.05


def test_the_default_substitute_takes_any_size_and_as_many_classes_as_appear():
    seeds = torch.linspace(0, 1, 8).view(8, 1, 1, 1).expand(-1, 3, 70, 33)
    net = train_substitute(lambda x: (x.mean((1, 2, 3)) * 6).round(), seeds, queries=8)
    assert not net.training and net(torch.rand(2, 3, 9, 50)).shape == (2, 7)


def test_the_substitute_attack_pools_its_queries_and_comes_near_the_white_box():
    weights, images, labels = make_case()
    model = LabelsOnly(linear(weights[0]))
    result = substitute(model, images, labels, eps=0.05, queries=12)
    assert result.queries.tolist() == [12] * len(images) and len(model.seen) == 12 * len(images)
    assert torch.equal(result.success, model.model(result.images).argmax(1) != labels)
    best = fooled_in_closed_form(weights[0], weights[0], images, labels, 0.05)[0]
    assert result.success.sum() >= 0.7 * best.sum()


def test_an_oracle_with_one_answer_teaches_nothing():
    images = make_case(4)[1]
    with pytest.raises(pw.PatchwashError, match="same answer"):
        train_substitute(lambda x: [0] * len(x), images, queries=4)
    with pytest.raises(pw.attacks.GradientError):
        substitute(lambda x: [0] * len(x), images, 0, eps=0.1, queries=2)


def test_an_architecture_with_too_few_outputs_is_named():
    with pytest.raises(pw.PatchwashError, match="2 outputs, for 6 classes"):
        train_substitute(
            lambda x: [5] * len(x), make_case(4)[1], queries=4, architecture=linear(torch.ones(16))
        )


class Detached(nn.Sequential):
    def forward(self, images):
        return super().forward(images.detach())


def test_the_matrix_agrees_with_the_closed_form_and_models_without_gradients_are_targets():
    weights, images, labels = make_case()
    models = {
        "a": linear(weights[0]),
        "b": linear(weights[1]),
        "function": LabelsOnly(linear(weights[2])),
        "detached": Detached(linear(weights[2])),
    }
    matrix = transfer_matrix(models, images, labels, eps=0.03)
    assert (matrix.sources, matrix.targets) == (["a", "b", ENSEMBLE], list(models))
    for row in range(2):
        for column, weight in enumerate(weights[[0, 1, 2, 2]]):
            fooled, right = fooled_in_closed_form(weights[row], weight, images, labels, 0.03)
            assert matrix.counted[row, column] == right.sum()
            assert matrix.fooled[row, column] == (fooled & right).sum()
    assert matrix.rate[2, :2].tolist() == [matrix.rate[1, 0], matrix.rate[0, 1]]  # one left out
    assert 0 < matrix.counted[2, 2] <= matrix.counted[:2, 2].min()
    with pytest.raises(pw.PatchwashError, match="none can be a source"):
        transfer_matrix({"detached": models["detached"]}, images, labels, eps=0.03)


def test_transfer_begins_at_the_kappa_that_spans_the_gap_between_two_boundaries():
    images, weight = torch.full((3, *SHAPE), 0.5), torch.ones(16)
    targets = {"near": LabelsOnly(linear(weight, 2)), "far": linear(weight, 4)}
    curve = kappa_curve(linear(weight, 1.5), targets, images, 0, [0, 2, 4, 100])
    assert curve.rate[:3].tolist() == [[0, 0], [1, 0], [1, 1]]
    assert curve.distance[:3].tolist() == pytest.approx([1.5 / 4, 3.5 / 4, 5.5 / 4], rel=0.02)
    # Where the source itself withstood the attack, the targets are not credited.
    assert not curve.counted[3].any() and math.isnan(curve.rate[3, 0])
