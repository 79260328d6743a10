import copy
import json

import pytest
import torch
from PIL import Image
from torch import nn

import patchwash as pw
from patchwash import certify
from patchwash.certify import verification
from patchwash.certify.noise_radius import Majority, sensitivity


def on(device, *things):
    return [copy.deepcopy(each).to(device) for each in things]


def case(count=12, dtype=torch.float32):
    """A small net with every kind of step, images, and its predictions."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 1, 1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(True)),
        *(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, 1, 2, 2, groups=2), nn.LeakyReLU(0.1)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)),
    ).eval()
    images = torch.rand(count, 3, 2, 2).repeat_interleave(3, 2).repeat_interleave(3, 3)
    with torch.no_grad():
        model[-1].bias -= model(images).mean(0)
        model, images = model.to(dtype), images.to(dtype)
        return model, images, model(images).argmax(1)


@pytest.fixture
def without_cudnn(monkeypatch):
    """The arithmetic that the manual tells users to deploy with."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def wide_convolution(kernel, groups=1):
    """Shapes for which cuDNN likes TF32, Winograd or the FFT. All terms are positive, and every
    weight lies just under halfway between two TF32 numbers, so those errors would add up."""
    wide = nn.Conv2d(64, 64, kernel, padding="same", groups=groups, bias=False)
    fan_out = nn.Conv2d(1, 64, 1, bias=False)
    nn.init.constant_(fan_out.weight, 1)
    nn.init.constant_(wide.weight, 1 + 0.99 * 2**-11)
    images = torch.zeros(2, 1, 8, 8)
    images[..., :2] = torch.rand(2, 1, 8, 2, generator=torch.Generator().manual_seed(0))
    return nn.Sequential(fan_out, wide, nn.Flatten()), images


@pytest.mark.parametrize(("kernel", "groups"), [(3, 1), (5, 1), (7, 4), (3, 64)])
def test_bounds_hold_the_truth_on_wide_convolutions(device, monkeypatch, kernel, groups):
    """Far from the lit columns every product is 0, and a transform would leave noise there."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, images = wide_convolution(kernel, groups)
    truth = copy.deepcopy(model).double()(images.double())
    expected = certify.output_bounds(model, images, 0)
    model, images = on(device, model, images)
    lower, upper = (end.cpu() for end in certify.output_bounds(model, images, 0))
    assert torch.backends.cudnn.enabled and torch.backends.cudnn.benchmark
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    for values in truth, model(images).cpu(), model(images.repeat(9, 1, 1, 1))[:2].cpu():
        assert ((lower <= values) & (values <= upper)).all()
    assert (upper - lower <= 2.1 * (expected.upper - expected.lower)).all()
    assert (upper - lower)[truth == 0].max() < 1e-15


def test_bounds_hold_where_the_user_allows_tf32(device, without_cudnn):
    model, images = on(device, *wide_convolution(3))
    usual = torch.sub(*certify.output_bounds(model, images, 0)).abs().max()
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        lower, upper = certify.output_bounds(model, images, 0)
        logits = model(images)
    finally:
        matmul.fp32_precision = before
    assert ((lower <= logits) & (logits <= upper)).all()
    assert (upper - lower).max() > 10 * usual


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_outputs_stay_inside_the_bounds(device, without_cudnn, dtype):
    model, images, _ = on(device, *case(3, dtype))
    for eps in 0, 0.02:
        lower, upper = certify.output_bounds(model, images, eps)
        noise = eps * torch.randn(20, *images.shape).sign().to(images)
        logits = model((images + noise).clamp(0, 1).flatten(0, 1)).unflatten(0, (20, -1))
        assert ((lower <= logits) & (logits <= upper) & (upper - lower < 100)).all()


@pytest.mark.parametrize("moves_images", [True, False])
def test_ibp_and_lipschitz_agree_with_the_cpu(device, moves_images):
    model, images, labels = case()
    expected = certify.ibp(model, images, labels, 0.004), certify.lipschitz(model, images, labels)
    model, images = model.to(device), images.to(device if moves_images else "cpu")
    found, report = certify.ibp(model, images, labels, 0.004), certify.lipschitz(model, images)
    assert found.certified.device == report.radius.device == images.device
    assert found.prediction.tolist() == report.prediction.tolist() == labels.tolist()
    assert found.certified.tolist() == expected[0].certified.tolist()
    assert 0 < found.certified.sum() < len(images)
    assert report.overall == pytest.approx(expected[1].overall)
    torch.testing.assert_close(report.radius.cpu(), expected[1].radius, atol=1e-4, rtol=0)
    assert certify.operator_norm(model[0], (3, 20, 20)) == pytest.approx(
        certify.operator_norm(case()[0][0], (3, 20, 20))
    )


@pytest.mark.parametrize("moves_images", [True, False])
def test_exact_verification_agrees_with_the_cpu(device, without_cudnn, moves_images, monkeypatch):
    torch.manual_seed(0)
    hidden = nn.Conv2d(1, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 8), nn.ReLU()
    model, images = nn.Sequential(*hidden, nn.Linear(8, 3)), torch.rand(24, 1, 3, 3)
    model[-1].bias.data -= model(images).mean(0).detach()
    labels = model(images).argmax(1)
    expected = certify.exact(model, images, labels, 0.06)
    assert "counter-example" in expected.verdicts
    assert expected.certified.sum() > certify.ibp(model, images, labels, 0.06).certified.sum()
    model, images = model.to(device), images.to(device if moves_images else "cpu")
    if moves_images:  # then the solver has to find the counter-examples
        monkeypatch.setattr(verification, "pgd", lambda *case, eps: pw.attacks.pgd(*case, eps=0))
    found = certify.exact(model, images, labels, 0.06)
    assert found.verdicts == expected.verdicts
    assert (model(found.images.to(device)).argmax(1).cpu() == labels).equal(expected.certified)
    assert (found.images - images).abs().max() <= 0.06 + 1e-6


def test_the_training_bounds_agree_with_the_cpu(device):
    def loss_and_gradient(model, images, labels):
        margins = certify.MarginBound(model, (3, 6, 6))(images, labels, 0.01)
        loss = certify.LipschitzPenalty(model, (3, 6, 6))() - margins.mean()
        return loss.detach().cpu(), torch.autograd.grad(loss, model[-1].weight)[0].cpu()

    found = loss_and_gradient(*on(device, *case()))
    torch.testing.assert_close(found, loss_and_gradient(*case()), atol=0.02, rtol=0.02)


def test_patch_cleanser_agrees_with_the_cpu(device):
    model, images, labels = case(8)
    expected = certify.patch_cleanser(model, images, labels, 1, masks_per_side=3)
    wanted = certify.PatchCleanser(model, 1, masks_per_side=3)(images[:2]).detach()
    defense = certify.PatchCleanser(model, 1, masks_per_side=3).to(device)
    found = defense.certify(images.to(device), labels.to(device))
    assert found.prediction.device == device and 0 < found.certified.sum() < len(images)
    assert found.prediction.tolist() == expected.prediction.tolist()
    assert found.certified.tolist() == expected.certified.tolist()
    logits = defense(leaf := images[:2].to(device).requires_grad_())
    torch.testing.assert_close(logits.detach().cpu(), wanted, atol=2e-6, rtol=0)  # so no TF32
    assert torch.autograd.grad(logits[:, 0].sum(), leaf)[0].any()


def test_patch_cleansers_near_ties_do_not_depend_on_the_batch(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 16, 2))
    model[-1].weight.data[1] = model[-1].weight.data[0] * (1 + 1e-7 * torch.randn(64 * 16))
    nn.init.zeros_(model[-1].bias)
    model, images = on(device, model, torch.rand(4, 3, 6, 6))
    one, four = (certify.PatchCleanser(model, 2, masks_per_side=2, batch_size=n) for n in (1, 4))
    assert one(images).equal(four(images))


@pytest.mark.parametrize(
    "settings",
    [{}, {"first_layer": "normalise"}, {"first_layer": "normalise", "noise": "laplace"}],
)
def test_pixel_dp_agrees_with_the_cpu(device, settings):
    """The noise may differ, but every draw votes for the label, so the radii do not."""
    model = nn.Sequential(
        nn.Conv2d(1, 1, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2)
    )
    nn.init.constant_(model[0].weight, 1 / 9)
    nn.init.constant_(model[0].bias, -0.5)
    model[3].weight.data, model[3].bias.data = torch.tensor([[-9.0], [9]]), torch.zeros(2)
    noisy, labels = pw.train.PixelDP(model, std=0.05, shape=(1, 6, 6), **settings), [0, 1]
    images = torch.tensor([0.0, 1]).view(2, 1, 1, 1).repeat(1, 1, 6, 6)
    expected, stretch = (
        certify.pixel_dp(noisy, images, labels, draws=50),
        sensitivity(noisy, (1, 6, 6)),
    )
    noisy, images = on(device, noisy, images)
    found = certify.pixel_dp(noisy, images, labels, draws=50)
    assert found.certified.device == device and found.certified.all()
    torch.testing.assert_close(found.radius.cpu(), expected.radius)
    assert sensitivity(noisy, (1, 6, 6)) == pytest.approx(stretch)
    assert Majority(noisy.eval())(images).argmax(1).tolist() == labels


MODELS = """
import torch
import patchwash as pw
from torch import nn

plain = nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
plain[0].weight.data = torch.tensor([-0.1, 0.1]).view(2, 1, 1, 1).repeat(1, 3, 3, 3)
plain[0].bias.data = torch.tensor([2.7, 0])
noisy = pw.train.PixelDP(plain, std=0.01)
"""


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        ("plain", ["patch-cleanser", "--patch-size", 1, "--masks-per-side", 3]),
        ("plain", ["ibp", "--eps", 0.1]),
        ("plain", ["exact", "--eps", 0.1]),
        ("plain", ["lipschitz", "--eps", 0.5]),
        ("noisy", ["pixel-dp", "--draws", 100]),
    ],
)
def test_each_command_agrees_with_the_cpu(cli, device, tmp_path, model, arguments):
    for label, level in (0, 0), (0, 200), (1, 140), (1, 255):
        (tmp_path / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 6), (level,) * 3).save(tmp_path / f"data/{label}/{level}.png")
    (tmp_path / "nets.py").write_text(MODELS)
    reports = []
    for each in "cpu", device:
        inputs = "--model", f"{tmp_path}/nets.py:{model}", "--data", tmp_path / "data"
        output = tmp_path / f"{len(reports)}.json"
        result = cli("certify", *arguments, *inputs, "--device", each, "-o", output)
        assert result.status == 0, result.err
        reports.append(json.loads(output.read_text()))
    assert [report["device"] for report in reports] == ["cpu", str(device)]
    assert reports[0]["accuracy"] == reports[1]["accuracy"]
    assert 0 < reports[1]["accuracy"]["certified"]["value"] < 1
