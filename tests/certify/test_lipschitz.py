import math
import random

import foolbox
import pytest
import torch
from torch import nn

from patchwash import PatchwashError, attacks, certify
from patchwash.certify import norms


def steepest(function, x):
    """The largest singular value of the explicit Jacobian."""
    jacobian = torch.autograd.functional.jacobian(function, x[None], vectorize=True)
    return torch.linalg.matrix_norm(jacobian.reshape(-1, x.numel()).double(), 2).item()


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.filterwarnings("ignore:Using padding")
def test_convolutions_against_the_explicit_matrix(seed, monkeypatch):
    torch.manual_seed(seed)
    draw = random.Random(seed).randint
    groups, kernel, dilation = draw(1, 2), (draw(1, 4), draw(1, 3)), (draw(1, 2), draw(1, 2))
    layout = (1, "same") if seed % 5 == 0 else ((draw(1, 3), draw(1, 3)), (draw(0, 4), draw(0, 2)))
    conv = nn.Conv2d(2, groups * draw(1, 2), kernel, *layout, dilation, groups)
    shape = 2, draw(10, 13), draw(8, 11)
    true = steepest(conv, torch.zeros(shape))
    assert true <= certify.operator_norm(conv, shape) <= true * 1.0001
    monkeypatch.setattr(norms, "_LARGEST_EXPLICIT", 0)  # as for a large input
    assert true <= certify.operator_norm(conv, shape) <= true * 1.25


def test_a_large_convolution_meets_its_closed_form():
    conv = nn.Conv2d(1, 1, 3, padding=1)
    nn.init.ones_(conv.weight)  # its reshaped kernel has norm 3
    true = (1 + 2 * math.cos(math.pi / 65)) ** 2
    assert true <= certify.operator_norm(conv, (1, 64, 64)) <= true * 1.01


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.MaxPool2d(2), 1),
        (nn.MaxPool2d(3, 2, 1), 2),
        (nn.MaxPool2d(3, 1, 1), 3),
        (nn.AvgPool2d(2), 0.5),
        (nn.AdaptiveAvgPool2d(1), 1 / 6),
        (nn.ReplicationPad2d(2), 3),
        (nn.ZeroPad2d(2), 1),
        (nn.Sigmoid(), 0.25),
        (nn.LeakyReLU(3), 3),
        (nn.Identity(), 1),
    ],
)
def test_layers_without_weights(layer, expected):
    assert expected <= certify.operator_norm(layer, (1, 6, 6)) <= expected * 1.000001


def test_branches_add():
    class Branches(nn.Module):
        def forward(self, x):
            return torch.cat([torch.sub(x, -x, alpha=2), x * 4], 1)

    report = certify.lipschitz(Branches(), (1, 2, 2))
    assert report.overall == pytest.approx(5)
    assert [layer.so_far for layer in report.layers] == pytest.approx([1, 3, 4, 5])
    assert str(report).splitlines()[-1].split() == ["overall", "5"]


@pytest.mark.parametrize("seed", range(6))
def test_no_attack_enters_the_radius(random_case, seed):
    model, images, labels = random_case(seed)
    report = certify.lipschitz(model, images)
    assert report.prediction.equal(labels) and (report.radius > 0).all()
    assert max(steepest(model, image) for image in images[:2]) <= report.overall
    eps = report.radius.median().item()
    peer = foolbox.PyTorchModel(model, (0, 1), "cpu")
    for success in (
        attacks.pgd(model, images, labels, eps=eps, norm=2, steps=10).success,
        foolbox.attacks.L2PGD(steps=10, rel_stepsize=0.3)(peer, images, labels, epsilons=eps)[2],
    ):
        assert not success[report.radius >= eps].any()


def test_radius_is_tight_on_a_linear_model():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torch.rand(20, 3, 2, 2)
    with torch.no_grad():
        true = model(images).diff().abs()[:, 0] / model[1].weight.diff(dim=0).norm()
    labels = model(images).argmax(1)
    radius = certify.lipschitz(model, images, labels).radius
    assert ((true - 1e-4 < radius) & (radius < true)).all()
    assert not certify.lipschitz(model, images, 1 - labels).radius.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("last", [nn.Identity(), nn.ReLU()])
def test_a_margin_lost_to_rounding_has_no_radius(dtype, last):
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2), last).to(dtype)
    model[1].weight.data[:, 0] = torch.tensor([1, 0])
    model[1].bias.data.fill_(4 / torch.finfo(dtype).eps)
    assert certify.lipschitz(model, torch.full((1, 1, 1, 1), 0.5)).radius == 0


def test_only_the_image_that_may_overflow_has_no_radius():
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 2)).half()
    weights = [[3e4]], [0], [[3], [0]], [0, 3e3]
    for parameter, values in zip(model.parameters(), weights, strict=True):
        parameter.data.copy_(torch.tensor(values))
    images = torch.tensor([0.1, 0.6]).view(2, 1, 1, 1)  # 0.6 plus its radius passes 65,504
    assert model(images.half()).isfinite().all()
    assert (certify.lipschitz(model, images).radius > 0).tolist() == [True, False]


def test_refuses_bad_shapes_and_weights():
    model = nn.Linear(2, 2)
    for shape in (2, (0,), (1, 1, 2, 2), "ab"):
        with pytest.raises(PatchwashError, match="shape of one input"):
            certify.lipschitz(model, shape)
    nn.init.constant_(model.weight, math.nan)
    with pytest.raises(PatchwashError, match="NaN"):
        certify.lipschitz(model, (2,))


def test_penalty_tracks_and_lowers_the_bound(random_case):
    model, images, _ = random_case(2)
    shape = images.shape[1:]
    penalty, before = certify.LipschitzPenalty(model, shape), certify.lipschitz(model, shape)
    assert 0.9 * before.overall < penalty().exp() < 1.0001 * before.overall
    optimiser = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(20):
        optimiser.zero_grad()
        penalty().backward()
        optimiser.step()
    after = certify.lipschitz(model, shape).overall
    assert after < before.overall / 2
    settled = [penalty() for _ in range(30)][-1]
    assert 0.9 * after < settled.exp() < 1.0001 * after
