"""IBP and exact verification, against sampling, brute force and attacks."""

import itertools

import foolbox
import numpy as np
import pytest
import torch
from scipy.optimize import OptimizeResult, linprog
from torch import nn

from patchwash import PatchwashError, attacks, certify
from patchwash.certify import operations, program, verification
from patchwash.certify.rounding import Rounding

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def linear(weight, bias):
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.weight.data, layer.bias.data = (torch.as_tensor(t).float() for t in (weight, bias))
    return layer


def around(images, eps, count=100):
    """Corners of the balls, and points inside them."""
    noise = torch.rand(count, *images.shape) * 2 - 1
    noise[::2] = noise[::2].sign()
    return (images + eps * noise.to(images.dtype)).clamp(0, 1)


@pytest.fixture
def solver_only(monkeypatch):
    """No PGD, so that the solver has to find every counter-example."""
    monkeypatch.setattr(verification, "pgd", lambda *case, eps: attacks.pgd(*case, eps=0, steps=0))


@pytest.mark.parametrize("seed", range(24))
def test_outputs_stay_inside_the_bounds(random_case, seed):
    model, images, _ = random_case(seed, dtype=FLOATS[seed % 4])
    for eps in (0, 1e-6, 0.02, 3):
        lower, upper = certify.output_bounds(model, images, eps)
        logits = model(around(images, eps, 30).flatten(0, 1)).unflatten(0, (30, -1))
        assert ((lower <= logits) & (logits <= upper)).all()
        if eps == 0 and seed % 4 == 0:
            assert (upper - lower).max() < 2e-3


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_allowance_covers_long_sums(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.AdaptiveAvgPool2d((1, 3000)), nn.Flatten(), nn.Linear(3000, 2))
    model[2].weight.data = torch.stack([torch.full((3000,), 0.1), torch.randn(3000)])
    model, images = model.to(dtype), torch.full((1, 1, 20, 3000), 0.7, dtype=dtype)
    lower, upper = certify.output_bounds(model, images, 0)
    terms = (model[:2](images).float() * model[2].weight.float()).detach().numpy()
    one_by_one = [np.add.accumulate(t, 1)[:, -1] for t in (terms, np.sort(terms), terms[:, ::-1])]
    for logits in [model(images), *(torch.tensor(s).to(dtype) + model[2].bias for s in one_by_one)]:
        assert ((lower <= logits) & (logits <= upper)).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_shortcuts_cover_the_full_allowance(dtype):
    torch.manual_seed(0)
    rounding, largest = Rounding(dtype, torch.device("cpu")), torch.finfo(dtype).max
    weight, bias = torch.randn(4, 3, 3, 3).double(), torch.randn(4).double()
    radius, size = torch.rand(2, 5, 3, 6, 6).double()
    for op in (
        operations.Dense(weight.view(18, 6), None),
        operations.Convolution(weight, bias, (2, 1), ((1, 2), (0, 0)), (1, 1), 1),
    ):
        full = op.spread(radius) + rounding.error(op, size)
        ratio = rounding.spread_with_error(op, radius, size.clone()) / full
        assert ratio.min() > 1 - 1e-14 and ratio.max() < 1.001
        ceiling, verdicts = rounding.ceiling(op, torch.ones_like(size[:1])), set()
        for power in range(24):
            sizes = size * (largest * 0.7**power)
            verdicts.add(fits := rounding.surely_fits(op, sizes))
            if fits or sizes.max() < ceiling:
                assert not rounding.error(op, sizes).isnan().any()
        assert verdicts == {True, False} and sizes.max() < ceiling


def test_allowance_follows_torch_settings(random_case):
    model, images, _ = random_case(0)
    usual = torch.sub(*certify.output_bounds(model, images, 0))
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert (torch.sub(*certify.output_bounds(model, images, 0)) < 20 * usual).all()
    finally:
        matmul.fp32_precision = before


def test_ibp_is_tight_on_a_linear_model():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 4)), torch.rand(300, 3, 2, 2)
    labels = model(images).argmax(1)
    directions = (model[1].weight[labels, None] - model[1].weight).sign()
    worst = model[1]((images.flatten(1)[:, None] - 0.08 * directions).clamp(0, 1))
    margins = worst[range(300), :, labels] - worst.diagonal(dim1=1, dim2=2)
    result = certify.ibp(model, images, labels, eps=0.08)
    assert result.prediction.equal(labels)
    assert result.certified.equal((margins > 0).sum(1) == 3)
    assert 20 < result.certified.sum() < 280
    torch.testing.assert_close(certify.MarginBound(model, (3, 2, 2))(images, labels, 0.08), margins)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", [certify.ibp, certify.exact])
@pytest.mark.filterwarnings("ignore:the model returns probabilities")
def test_ties_are_not_certified(method, dtype):
    def certified(weight, bias, eps):
        model = nn.Sequential(nn.Flatten(), nn.ReLU(), linear(weight, bias)).to(dtype)
        return bool(method(model, torch.full((1, 1, 1, 1), 0.5), [0], eps).certified)

    assert not certified([[1], [1]], [0, 0], 0)
    assert not certified([[0], [0]], [0, 0], 0.1)
    assert not certified([[1], [0]], [0, 0.25], 0.25)  # at the very edge
    assert certified([[1], [0]], [0, 0.25], 0.2)
    # The exact margin is 0.5 everywhere, and the model's own sum loses it.
    large = 4 / torch.finfo(dtype).eps
    assert not certified([[1], [0]], [large, large], 0)


def test_overflow_is_not_certified():
    layers = linear([[6e4], [6e4]], [6e4, 6e4]), nn.ReLU6(), linear([[1, 0], [0, 0]], [0, 0])
    model, images = nn.Sequential(nn.Flatten(), *layers), torch.zeros(1, 1, 1, 1)
    assert certify.ibp(model, images, [0], 0.5).certified
    assert not certify.ibp(model.half(), images, [0], 0.5).certified
    assert certify.output_bounds(model, images, 0.5).upper.isposinf().all()
    assert certify.exact(model, images, [0], 0.5).verdicts == ["unknown"]


def test_margin_bound_follows_training(random_case):
    model, images, labels = random_case(1, count=20)
    model.hidden = nn.utils.parametrizations.weight_norm(model.hidden)
    bound = certify.MarginBound(model.train(), images.shape[1:])
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    before = certify.ibp(model, images, labels, 0.02).certified.sum()
    for _ in range(40):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(-bound(images, labels, 0.02), labels)
        (loss + 0 * model(images).sum()).backward()  # which moves the running statistics
        optimiser.step()
    certified = certify.ibp(model, images, labels, 0.02).certified
    assert certified.sum() > before + 5
    assert certified.equal((bound(images, labels, 0.02) > 0).sum(1) == 2)
    with pytest.raises(PatchwashError, match="was read for"):
        bound(images[:, :, 1:], labels, 0.02)


def assert_real_counter_examples(model, images, labels, eps, result):
    broken = torch.tensor([verdict == "counter-example" for verdict in result.verdicts])
    assert (model(result.images).argmax(1) != labels).equal(broken)
    assert (result.images - images).abs().max() <= eps
    assert 0 <= result.images.min() <= result.images.max() <= 1
    return broken


def succeeds(attack, *case, **options):
    try:
        return attack(*case, **options).success
    except attacks.GradientError as error:  # a random network may be flat around an image
        return error.result.success


def test_certified_implies_verified_implies_unbroken(random_case, solver_only):
    counts = torch.zeros(3)
    for seed, eps in zip(range(6), itertools.cycle([0.005, 0.03]), strict=False):
        model, images, labels = random_case(seed, smooth=False)
        certified = certify.ibp(model, images, labels, eps).certified
        result = certify.exact(model, images, labels, eps)
        broken = assert_real_counter_examples(model, images, labels, eps, result)
        assert (certified <= result.certified).all()
        assert (broken ^ result.certified).all()
        peer = foolbox.PyTorchModel(model, (0, 1), "cpu")
        for success in (
            succeeds(attacks.pgd, model, images, labels, eps=eps, steps=20),
            succeeds(attacks.apgd, model, images, labels, eps=eps, steps=10),
            foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.3)(peer, images, labels, epsilons=eps)[
                2
            ],
        ):
            assert not (success & result.certified).any()
        counts += torch.stack([certified, result.certified & ~certified, broken]).sum(1)
    assert counts.min() >= 3


@pytest.mark.parametrize("seed", range(6))
def test_the_solver_finds_a_barely_wrong_point(random_case, solver_only, seed):
    model, image, label = random_case(seed + 6, smooth=False)
    image, label = image[:1], label[:1]
    point = image.clone().requires_grad_()
    for step in torch.linspace(0.02, 0, 20):
        logits = model(point)[0]
        margin = (logits[label] - logits)[torch.arange(3) != label].min()
        change = point - step * torch.autograd.grad(margin, point)[0].sign() - image
        point = (image + change.clamp(-0.02, 0.02)).clamp(0, 1)
    model.head.bias.data[label] -= margin.item() + 1e-3
    assert certify.exact(model, image, label, 0.02).verdicts == ["counter-example"]


def least_margin(model, image, label, eps):
    """One linear program for each pattern of a single hidden layer's ReLUs."""
    w, b, v, c = (p.detach().double().numpy() for p in model.parameters())
    box = [(max(x - eps, 0), min(x + eps, 1)) for x in image.flatten().tolist()]
    direction, offset, least = v[label] - v[1 - label], c[label] - c[1 - label], np.inf
    for on in map(np.array, itertools.product([0, 1], repeat=len(b))):
        flip = 1 - 2 * on
        found = linprog((direction * on) @ w, flip[:, None] * w, -flip * b, bounds=box)
        if found.status == 0:
            least = min(least, found.fun + (direction * on) @ b + offset)
    return least


def tiny_case(seed, eps):
    """The label's margin is shifted so that its least value in the ball is 0."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))
    image = torch.rand(1, 1, 1, 3)
    model[1].bias.data -= model[:2](image)[0].detach() * 0.9  # so that the ReLUs go either way
    model[3].bias.data[0] -= least_margin(model, image, 0, eps)
    return model, image


@pytest.mark.parametrize("seed", range(8))
def test_exact_agrees_with_brute_force(seed, solver_only):
    model, image = tiny_case(seed, 0.3)
    tie = model[3].bias[0].item()
    for shift, allowed in [
        (3e-4, {"verified"}),
        (-1e-4, {"counter-example"}),
        (0, {"unknown", "counter-example"}),
        (-1e-7, {"unknown", "counter-example"}),
    ]:
        model[3].bias.data[0] = tie + shift
        result = certify.exact(model, image, [0], 0.3)
        assert result.verdicts[0] in allowed
        assert_real_counter_examples(model, image, torch.tensor([0]), 0.3, result)


@pytest.mark.parametrize(("status", "verdict"), [(1, "time-out"), (2, "unknown"), (4, "unknown")])
def test_a_failed_solve_is_no_proof(monkeypatch, status, verdict):
    # |x - 0.5| - |x - 0.5| + 0.01 is positive, which no linear bound shows.
    hidden = linear([[1], [-1], [1], [-1]], [-0.5, 0.5, -0.5, 0.5])
    head = linear([[1, 1, -1, -1], [0, 0, 0, 0]], [0.01, 0])
    case = nn.Sequential(nn.Flatten(), hidden, nn.ReLU(), head), torch.full((1, 1, 1, 1), 0.5), [0]
    assert certify.exact(*case).verdicts == ["verified"]
    assert certify.exact(*case, timeout=0).verdicts == ["time-out"]
    failure = OptimizeResult(status=status, x=None, fun=1, mip_dual_bound=1)
    monkeypatch.setattr(program, "milp", lambda *_, **__: failure)
    result = certify.exact(*case)
    assert (result.verdicts, result.certified.tolist()) == ([verdict], [False])


def test_exact_refuses_what_it_cannot_solve():
    images = torch.zeros(1, 1, 32, 32)
    for layer, options, message in [
        (nn.Tanh(), {}, "tanh in 0 is not piecewise linear"),
        (nn.Conv2d(1, 64, 1), {}, "up to 50,000 values"),
        (nn.ReLU(), {"eps": float("nan")}, "eps must be at least 0"),
        (nn.ReLU(), {"timeout": -1}, "timeout must be at least 0"),
    ]:
        with pytest.raises(PatchwashError, match=message):
            certify.exact(nn.Sequential(layer, nn.Flatten()), images, [0], **options)
