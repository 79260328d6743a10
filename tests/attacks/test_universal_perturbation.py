import math

import pytest
import torch
from torch import nn

from patchwash.attacks.universal import boundary_spectrum, universal_perturbation
from patchwash.errors import PatchwashError
from patchwash.images import round_to_8_bits
from patchwash.threats.ball import size_of

SHAPE = (3, 6, 8)
every_norm = pytest.mark.parametrize(("norm", "eps"), [("linf", 0.013), ("l2", 0.13)])


def linear_case(classes=2, count=60):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(SHAPE), classes)).requires_grad_(False)
    model[1].weight.normal_()
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    images = torch.randint(108, 148, (count, *SHAPE)) / 255
    return model, images, model(images).argmax(1)


@every_norm
@pytest.mark.parametrize("target", [None, 1])
def test_it_is_the_steepest_direction_of_a_linear_model(norm, eps, target):
    model, images, labels = linear_case()
    weight = (model[1].weight[1] - model[1].weight[0]).view(SHAPE)
    result = universal_perturbation(
        model, images[labels == 0], 0, eps=eps, norm=norm, target=target, steps=20
    )
    best = eps * (weight.sign() if norm == "linf" else weight / weight.norm())
    assert torch.allclose(result.perturbation, best, atol=1e-5)


@pytest.mark.parametrize("target", [None, 2])
def test_the_fooling_rate_counts_changed_answers_on_held_out_images(target):
    model, images, clean = linear_case(classes=4)
    labels = clean.where(torch.arange(60) % 3 > 0, 0)  # some answers were wrong already
    result = universal_perturbation(
        model, images, labels, eps=0.01, target=target, steps=20, held_out=0.5
    )
    assert torch.allclose(result.images, (images + result.perturbation).clamp(0, 1), atol=1e-6)
    found, unseen = model(result.images).argmax(1), result.held_out
    hits = (found != clean)[unseen] if target is None else (found == 2)[unseen & (clean != 2)]
    assert unseen.sum() == 30
    assert 0 < result.fooling_rate == hits.double().mean() < 1
    assert torch.equal(result.success, found != labels if target is None else found == 2)


@pytest.mark.parametrize("confidence", [1, 300])
def test_classes_that_pull_opposite_ways_do_not_cancel(confidence):
    model, images, labels = linear_case(count=200)
    model[1].weight *= confidence
    model[1].bias *= confidence
    result = universal_perturbation(model, images, labels, eps=0.02, steps=40)
    assert result.success.float().mean() >= 0.9 * labels.bincount().min() / 200


def test_held_out_images_have_no_part_in_the_training():
    model, images, labels = linear_case(classes=4)
    first = universal_perturbation(model, images, labels, eps=0.02, steps=10)
    images[first.held_out], labels[first.held_out] = 0.3, 1
    second = universal_perturbation(model, images, labels, eps=0.02, steps=10)
    assert torch.equal(first.perturbation, second.perturbation)
    none = universal_perturbation(model, images, labels, eps=0.02, steps=1, held_out=0)
    assert math.isnan(none.fooling_rate)


@every_norm
@pytest.mark.parametrize("storage", ["8 bits", torch.float32, torch.bfloat16])
def test_stored_images_are_inside_the_budget(norm, eps, storage):
    model, images, labels = linear_case()
    eight_bit, images[:, :, 0] = storage == "8 bits", 1
    images = images if eight_bit else images.to(storage)
    result = universal_perturbation(
        model, images, labels, eps=eps, norm=norm, steps=5, eight_bit=eight_bit
    )
    distance = size_of(result.images.float() - images.float(), norm)
    assert torch.equal(distance, result.distance)
    assert eps / 2 < distance.min() <= distance.max() <= eps
    assert size_of(result.perturbation[None], norm) <= eps
    if eight_bit:
        assert torch.equal(result.images, round_to_8_bits(result.images))
        assert torch.allclose(result.images, (images + result.perturbation).clamp(0, 1), atol=1e-6)


def test_normals_span_no_more_directions_than_there_are_boundaries():
    model, images, labels = linear_case(classes=3, count=30)
    labels[0] = (labels[0] + 1) % 3  # a misclassified image has no normal
    normals, random = boundary_spectrum(model, images, labels)
    assert len(normals) == len(random) == 29
    assert normals.square().sum() == pytest.approx(29, rel=1e-3)
    assert random.square().sum() == pytest.approx(29, rel=1e-3)
    assert normals[1] > 2 and normals[2] < 0.01
    # The edges of the Marchenko-Pastur law are 1 -+ sqrt(29 / 144).
    assert 0.45 < random[-1] < random[0] < 1.55


def test_bad_input_is_named():
    model, images, labels = linear_case()
    with pytest.raises(PatchwashError, match="held_out must be a share"):
        universal_perturbation(model, images, labels, eps=0.1, held_out=20)
    with pytest.raises(PatchwashError, match="no boundary was found"):
        boundary_spectrum(model, images, 1 - labels)
