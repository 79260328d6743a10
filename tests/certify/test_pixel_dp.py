import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import patchwash as pw
from patchwash.certify.noise_radius import Majority, _reach, sensitivity, vote_bounds
from patchwash.models.classifier import Classifier
from patchwash.models.nets.pixel_dp import PixelDP

SHAPE = (1, 4, 4)
ORDERS = {"gaussian": 2, "laplace": 1}
PLACES = [None, "normalise", "parseval"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 6), nn.Linear(6, 2))
    model[1].weight.data *= 7
    model[2].bias.data -= model(torch.full((1, *SHAPE), 0.5))[0].detach()
    return model.eval()


def convolutional(**options):
    first = nn.Conv2d(1, 3, 3, padding=1, **options)
    net = nn.Sequential(nn.Sequential(first, nn.ReLU()), nn.Flatten(), nn.Linear(48, 2))
    return Classifier(net, mean=[0.5], std=[0.2])


def matrix_of(module):
    return torch.func.jacrev(lambda x: module(x).flatten())(torch.zeros(1, *SHAPE)).flatten(1).data


def distances(model, images, order):
    """Symmetric noise leaves a linear model's boundary where it is."""
    margins = model(images).diff().abs()[:, 0].detach()
    return margins / matrix_of(model).diff(dim=0)[0].norm({1: math.inf, 2: 2}[order])


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("first_layer", PLACES)
@pytest.mark.parametrize("noise", ORDERS)
def test_the_radius_never_exceeds_a_linear_models_true_one(noise, first_layer, norm):
    model, images = linear(), torch.rand(40, *SHAPE)
    noisy = PixelDP(model, 0.1, noise, first_layer=first_layer, shape=SHAPE)
    noisy.train()(images)
    found = pw.certify.pixel_dp(noisy.eval(), images, norm=norm)
    answered = found.prediction >= 0
    assert answered.sum() > 15 and found.certified.equal(answered)
    assert found.prediction[answered].equal(model(images).argmax(1)[answered])
    assert (found.radius <= distances(model, images, norm)).all()


@pytest.mark.parametrize(("noise", "tightness"), [("gaussian", 0.9), ("laplace", 0.6)])
@pytest.mark.parametrize("first_layer", [None, "normalise"])
def test_the_radius_is_near_the_true_one_whatever_training_estimated(noise, tightness, first_layer):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1), nn.Linear(1, 2, bias=False))
    model[1].weight.data, model[1].bias.data = torch.eye(16)[:1], torch.tensor([-0.5])
    model[2].weight.data = torch.tensor([[-1.0], [1.0]])
    noisy = PixelDP(model, 1, noise, first_layer=first_layer, shape=SHAPE)
    if first_layer:
        model[2].weight.data /= 3
        for each in model[1].parameters():
            each.data *= 3  # the stored gain is now a third of the truth
    found = pw.certify.pixel_dp(noisy, torch.ones(1, *SHAPE), norm=ORDERS[noise], draws=30_000)
    assert tightness * 0.5 < found.radius.item() <= 0.5


@pytest.mark.parametrize("noise", ORDERS)
def test_the_noise_has_the_stated_distribution(noise):
    drawn = PixelDP(nn.Flatten(), 0.3, noise).sample(torch.zeros(1, *SHAPE), 1000).flatten()
    law = stats.norm(scale=0.3) if noise == "gaussian" else stats.laplace(scale=0.3 / math.sqrt(2))
    assert stats.kstest(drawn, law.cdf).pvalue > 0.01


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.9, 0.1), (0.4, 0.35, 0.25), (0.1,) * 10])
def test_the_bounds_cover_the_true_shares(shares):
    counts = np.random.default_rng(0).multinomial(60, shares, 3000)
    top, rival = vote_bounds(counts, 60, 0.8)
    leads = np.eye(len(shares), dtype=bool)[counts.argmax(1)]
    wrong = (top > (leads * shares).sum(1)) | (rival < (~leads * shares).max(1))
    assert 0 < wrong.mean() <= 0.2


def test_the_bounds_are_clopper_and_pearsons():
    top, rival = vote_bounds(np.array([[10, 70, 10, 10], [0, 0, 0, 0]]), 100, 0.96)
    assert top[0] == pytest.approx(stats.binomtest(70, 100).proportion_ci(0.99).low)
    assert rival[0] == pytest.approx(stats.binomtest(10, 100).proportion_ci(0.99).high)
    assert top[1] == 0


def test_the_gaussian_radius_is_at_least_the_papers():
    top, rival = np.array([[0.6, 0.9, 0.999, 0.5]]), np.array([[0.4, 0.1, 0.001, 0.1]])
    epsilon = np.linspace(0.01, 1, 100)[:, None]
    delta = ((top - np.exp(2 * epsilon) * rival) / (1 + np.exp(epsilon))).clip(1e-300)
    classical = np.where(delta > 1e-300, epsilon / np.sqrt(2 * np.log(1.25 / delta)), 0).max(0)
    assert (classical > 0).all() and (_reach("gaussian", top, rival)[0] > classical).all()


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
@pytest.mark.parametrize("first_layer", PLACES[1:])
@pytest.mark.parametrize("noise", ORDERS)
def test_training_holds_the_sensitivity_and_the_certificate_bounds_it(
    noise, first_layer, padding_mode
):
    model, labels = convolutional(padding_mode=padding_mode), torch.arange(32) % 2
    images = 0.6 * labels.view(-1, 1, 1, 1) + 0.4 * torch.rand(32, *SHAPE)
    noisy = PixelDP(model, 0.1, noise, first_layer=first_layer, shape=SHAPE)
    pw.train.fit(noisy, (images, labels), epochs=20, learning_rate=0.03)
    true = float(torch.linalg.matrix_norm(matrix_of(noisy.halves()[0]), ORDERS[noise]))
    assert true <= sensitivity(noisy, SHAPE) * (1 + 1e-6) < 2.1 * true
    assert float(noisy.gain) == pytest.approx(true, rel=0.15)
    kernels = model.net[0][0].weight.flatten(1)
    assert torch.allclose(kernels @ kernels.T, torch.eye(3), atol=0.02) == (
        first_layer == "parseval"
    )
    assert pw.certify.pixel_dp(noisy, images, labels, draws=100).certified.sum() > 28


@pytest.mark.parametrize("first_layer", PLACES)
def test_with_little_noise_it_is_the_model_and_has_its_gradient(first_layer):
    model, images = convolutional(), torch.rand(3, *SHAPE, requires_grad=True)
    noisy = PixelDP(model, 1e-7, first_layer=first_layer, shape=SHAPE)
    outputs = noisy(images), model(images).log_softmax(1)
    assert torch.allclose(*outputs, atol=1e-4)
    gradients = (torch.autograd.grad(each[:, 0].sum(), images)[0] for each in outputs)
    assert torch.allclose(*gradients, atol=1e-4)


def test_it_abstains_on_a_tie_and_never_certifies_a_wrong_label_or_nan():
    model = linear()
    images = torch.cat([torch.full((1, *SHAPE), 0.5), torch.rand(9, *SHAPE)])
    noisy = PixelDP(model, 0.05)
    found = pw.certify.pixel_dp(noisy, images, 1 - model(images).argmax(1))
    assert found.prediction[0] == -1 and found.prediction.max() >= 0
    assert not found.radius.any() and not found.certified.any()
    model[2].bias.data[0] = math.nan
    assert pw.certify.pixel_dp(noisy, images).prediction.tolist() == [-1] * 10
    assert pw.certify.pixel_dp(noisy, images[:0]).radius.shape == (0,)


def test_the_seed_decides_and_nothing_else_is_touched():
    noisy, images = PixelDP(linear()).train(), torch.rand(8, *SHAPE)
    state = torch.get_rng_state()
    one, same, other = (pw.certify.pixel_dp(noisy, images, seed=s).radius for s in (0, 0, 1))
    assert one.equal(same) and not one.equal(other)
    assert torch.get_rng_state().equal(state) and noisy.training


def test_the_majority_is_right_where_a_few_draws_are_not():
    model, images = linear(), torch.rand(300, *SHAPE)
    images = images[distances(model, images, 2) > 0.15]
    noisy, truth = PixelDP(model, 1), model(images).argmax(1)
    assert (noisy(images).argmax(1) != truth).sum() > 20
    assert Majority(noisy)(images).argmax(1).equal(truth)


def test_a_model_may_squeeze_its_only_image_away():
    model = linear()
    model.register_forward_hook(lambda module, inputs, logits: logits.squeeze())
    assert PixelDP(model, draws=1)(torch.rand(1, *SHAPE)).shape == (1, 2)


@pytest.mark.parametrize("noise", ORDERS)
def test_a_model_wrapped_in_inference_mode_certifies_and_trains(noise):
    model, images = linear(), torch.rand(4, *SHAPE)
    with torch.inference_mode():
        noisy = PixelDP(model, 0.01, noise, first_layer="normalise", shape=SHAPE)
        found = pw.certify.pixel_dp(noisy, images, draws=50)
    assert found.radius.any() and found.radius.equal(
        pw.certify.pixel_dp(noisy, images, draws=50).radius
    )
    noisy.train()(images).sum().backward()
    assert model[1].weight.grad.any()


def test_other_certificates_name_the_right_one():
    with pytest.raises(pw.PatchwashError, match="only pixel-dp"):
        pw.certify.ibp(Classifier(PixelDP(linear())), torch.rand(1, *SHAPE), [0])


def hooked():
    model = linear()
    model.register_forward_pre_hook(lambda module, inputs: 1 - inputs[0])
    return model


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (linear(), {"std": 0}, "above 0"),
        (linear(), {"noise": "pink"}, "unknown noise"),
        (linear(), {"first_layer": "clip"}, "normalise, parseval"),
        (linear(), {"first_layer": "Normalize"}, "needs shape"),
        (linear(), {"first_layer": "parseval", "shape": (1, 5, 5)}, "fails on images of shape"),
        (nn.Sequential(nn.ReLU(), linear()), {"first_layer": "parseval"}, "ReLU comes first"),
        (hooked(), {"first_layer": "normalise", "shape": SHAPE}, "computes something else"),
        (Residual(nn.Linear(4, 4)), {"first_layer": "parseval"}, "Residual comes first"),
    ],
)
def test_bad_models_are_refused(model, options, message):
    with pytest.raises(pw.PatchwashError, match=message):
        PixelDP(model, **options)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (linear(), {}, "not a PixelDP model"),
        (Classifier(PixelDP(linear()), mean=[0], std=[0.1]), {}, "nothing in front"),
        (PixelDP(linear()).half(), {}, "too coarse"),
        (PixelDP(linear().append(nn.BatchNorm1d(2, track_running_stats=False))), {}, "mixes"),
        (PixelDP(nn.Identity()), {}, "N x classes"),
        (PixelDP(linear()), {"confidence": 99}, "between 0 and 1"),
        (PixelDP(linear()), {"norm": "linf"}, "unknown norm"),
        (PixelDP(linear()), {"labels": [2]}, "label 2"),
    ],
)
def test_bad_certificates_are_refused(model, options, message):
    with pytest.raises(pw.PatchwashError, match=message):
        pw.certify.pixel_dp(model, torch.rand(1, *SHAPE), **options)


def test_a_seed_gives_the_same_noise_however_the_batch_is_split(monkeypatch):
    net, sizes = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), []
    net.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    model, images, answers = PixelDP(net).eval(), torch.rand(5, *SHAPE), []
    for size in (20, 8):
        monkeypatch.setattr("patchwash.models.nets.pixel_dp.pass_size", lambda _, n=size: n)
        torch.manual_seed(0)
        answers.append(model(images))
    torch.testing.assert_close(*answers)
    assert sizes == [20, 8, 8, 4]
