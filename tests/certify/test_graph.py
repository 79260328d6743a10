import copy
from contextlib import suppress
from functools import partial

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from patchwash import PatchwashError, certify
from patchwash.certify.graph import Graph, walk
from patchwash.models.classifier import Classifier

IMAGES = torch.rand(3, 3, 4, 4, generator=torch.Generator().manual_seed(0))


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.conv = function, nn.Conv2d(3, 3, 1)
        self.register_buffer("state", torch.ones(()))

    def forward(self, images):
        return self.function(self, self.conv(images)).flatten(1)


def assert_reads_faithfully(model, images=IMAGES):
    steps = Graph(model, images).precise_steps()
    found = walk(steps, images.double(), lambda step, *inputs: step.op(*inputs))
    expected = model.eval()(images.clone()).double()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def aliased_sum(self, x):
    same = x
    x += 1  # a symbolic trace would leave `same` as it was
    return same + x


def ignored_result(self, x):
    x.relu_()
    F.hardtanh(x, 0.1, 0.2, inplace=True)
    return x


@pytest.mark.parametrize(
    "function",
    [
        aliased_sum,
        ignored_result,
        lambda s, x: x.relu() if isinstance(x, torch.Tensor) else x,
        lambda s, x: torch.sigmoid(x).tanh_() + F.logsigmoid(x) + F.leaky_relu_(x.clone(), 2),
        lambda s, x: x.clamp(max=0.1) + x.clamp_min(0.2) + torch.clip(x, -0.1, 0.1),
        lambda s, x: torch.sub(s.state, x, alpha=2) / torch.tensor([3, 7, 11]).view(3, 1, 1),
        lambda s, x: x - x.mean((2, 3), keepdim=True) + x.sum(1).unsqueeze(1),
        lambda s, x: x[:, :1] * x.new_tensor([1.0, -2.0]).view(2, 1, 1),
        lambda s, x: x.permute(0, 2, 3, 1).contiguous() @ s.conv.weight[:2, :, 0, 0].T,
        lambda s, x: torch.cat(x.chunk(2, 2)[::-1], 1).flip(3)[..., ::2],
        lambda s, x: F.prelu(x, s.conv.bias) + F.prelu(x.flatten(1), s.state).view_as(x),
        lambda s, x: x.amax((-1, -2)) + x.amax((2, 3), keepdim=True).flatten(1),
        lambda s, x: x.unbind(1)[0] - x.unbind(-3)[2],
        lambda s, x: F.pad(x, (1, 0, -1, 2), value=0.3),
        lambda s, x: F.conv2d(x, torch.ones(3, 1, 2, 4), padding="same", groups=3),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_reads_each_form(function):
    assert_reads_faithfully(Around(function))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_follows_hooks_subclasses_and_parametrisations():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(
        parametrizations.spectral_norm(nn.Conv2d(3, 2, 1)),
        nn.utils.weight_norm(nn.Conv2d(2, 2, 1)),
        nn.Flatten(),
        Doubled(32, 4),
        parametrizations.weight_norm(nn.Linear(4, 2)),
        nn.ReLU(),
    )
    model[5].forward = torch.tanh
    model[3].register_forward_hook(lambda module, inputs, output: -output)
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] - 1)
    assert_reads_faithfully(model)


def test_reads_a_resnet_in_its_wrapper():
    net = timm.create_model("resnet18", channels=(4, 4, 8, 8), zero_init_last=False)
    model = Classifier(net, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.2), channels=3)
    assert_reads_faithfully(model, torch.rand(2, 1, 32, 32))
    assert_reads_faithfully(Classifier(nn.Flatten(), channels=1))


def stale_view(self, x):
    flat = x.flatten(1)
    x.relu_()
    return flat


def swallowed(self, x):
    try:
        return F.gelu(x)
    except ValueError:
        return x


def remembers(self, x):
    before, self.last = getattr(self, "last", 0), x[:1].clone() if len(x) > 2 else len(x)
    return x + before


SCRIPTED = torch.jit.CompilationUnit("def double(x):\n    return x + x\n").double


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, x: F.gelu(x), "gelu .* not monotone"),
        (lambda s, x: nn.SiLU()(x), "silu .* not monotone"),
        (lambda s, x: x.softmax(1), "softmax .* return the logits"),
        (lambda s, x: F.leaky_relu(x, -1), "negative slope"),
        (lambda s, x: F.softplus(x, threshold=1), "threshold"),
        (lambda s, x: x * x, "mul of two values"),
        (lambda s, x: 1 / x, "rdiv"),
        (lambda s, x: x.div(2, rounding_mode="floor"), "div with these arguments"),
        (lambda s, x: x if x.max() > 0 else -x, "max"),
        (lambda s, x: x if x.tolist() else -x, "tolist .* branch"),
        (lambda s, x: x + torch.from_numpy(x.numpy()), "numpy"),
        (lambda s, x: x + x.data, "data"),
        (lambda s, x: x + SCRIPTED(x), "TorchScript"),
        (lambda s, x: x + torch.randn(4), "randn .* random"),
        (lambda s, x: F.dropout(x), "dropout in training mode"),
        (lambda s, x: nn.BatchNorm2d.forward(NO_STATISTICS, x), "without running statistics"),
        (lambda s, x: x - x.mean(0, keepdim=True), "mean across the batch"),
        (lambda s, x: x.amax(1), "amax over anything but"),
        (lambda s, x: x.unbind(0)[0], "unbind across the batch"),
        (lambda s, x: x.flip(0), "flip across the batch"),
        (lambda s, x: x.transpose_(1, 2), "transpose in place"),
        (lambda s, x: x.half().float(), "change of precision"),
        (lambda s, x: x * s.state.add_(1), "add on a weight or buffer"),
        (lambda s, x: x / len(x), "same thing at every call"),
        (lambda s, x: torch.ones(len(x), 2), "computed from its input"),
        (remembers, "same thing at every call"),
        (stale_view, "changed in place"),
        (swallowed, "gelu"),
    ],
)
def test_refuses_by_name(function, message):
    model = Around(function)
    with pytest.raises(PatchwashError, match=message):
        certify.ibp(model, IMAGES, [0, 0, 0])
    assert model.state == 1


NO_STATISTICS = nn.BatchNorm2d(3, track_running_stats=False).eval()


def test_names_the_layer():
    model = nn.Sequential(nn.Flatten(), nn.Sequential(nn.Linear(48, 2), nn.LayerNorm(2)))
    with pytest.raises(PatchwashError, match=r"layer_norm in 1\.1 is not supported"):
        certify.lipschitz(model, IMAGES)


@pytest.mark.parametrize("seed", range(3))
def test_prelu_of_either_sign_and_global_max_pooling_are_bounded(seed):
    model = Around(lambda s, x: F.prelu(x, torch.tensor([-0.7, 0.2, 1.5])).amax((2, 3)))
    generator = torch.Generator().manual_seed(seed)
    model.conv.weight.data.normal_(generator=generator)
    image = IMAGES[seed, None, :, :2, :1]
    tried = (image + 0.3 * torch.randn(2000, 3, 2, 1, generator=generator).sign()).clamp(0, 1)
    logits, label = model(tried), model(image).argmax(1)
    lower, upper = certify.output_bounds(model, image, 0.3)
    assert ((lower <= logits) & (logits <= upper)).all()
    stretch = (logits - model(image)).norm(dim=1) / (tried - image).flatten(1).norm(dim=1)
    assert stretch.max() <= certify.lipschitz(model, image).overall
    (verdict,) = certify.exact(model, image, label, 0.3).verdicts
    assert verdict == "counter-example" or (
        verdict == "verified" and (logits.argmax(1) == label).all()
    )


METHODS = {
    "ibp": lambda *case: certify.ibp(*case, 0.003).certified,
    "exact": lambda *case: certify.exact(*case, 0.01).certified,
    "lipschitz": lambda *case: certify.lipschitz(*case).radius,
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_any_mode_gives_one_result_and_leaves_no_trace(random_case, method):
    model, images, labels = random_case(3, smooth=False)
    expected = method(model, images, labels)
    assert expected.any()
    weights, random_state = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert method(model, images.clone(), labels).equal(expected)
    assert model.norm.training and model.head.weight.requires_grad
    assert torch.get_rng_state().equal(random_state)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_checks_its_input(random_case, method):
    model, images, labels = random_case(0, smooth=False)
    assert method(model, images[:0], []).shape == (0,)
    for case, message in [
        ((model, images * 255, labels), "divide by 255"),
        ((model, images, labels[:2]), "one per image"),
        ((model, images, ["cat"] * len(images)), r"one per image, not \['cat'"),
        ((model, images, labels + 3), "3 classes"),
        ((model, images[:, :, :3], labels), "fails on inputs"),
        ((model.stem, images, labels), "N x classes"),
        ((torch.relu, images, labels), "nn.Module"),
    ]:
        with pytest.raises(PatchwashError, match=message):
            method(*case)


def test_convolutions_run_without_cudnn_and_the_setting_comes_back():
    model, seen = nn.Sequential(nn.Conv2d(1, 2, 4), nn.Flatten()), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.enabled))
    for method in certify.ibp, certify.lipschitz, partial(certify.patch_cleanser, patch_size=1):
        method(model, torch.rand(2, 1, 4, 4), [0, 1])
    assert seen == {False} and torch.backends.cudnn.enabled


@pytest.mark.parametrize("method", ["ibp", "exact", "lipschitz", "patch_cleanser"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_broken_weights_and_pixels_are_never_certified(method, value):
    run = partial(getattr(certify, method), **{"patch_size": 1} if "patch" in method else {})
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2, 2))
    nn.init.zeros_(model[3].weight)
    model[3].bias.data = torch.tensor([9.0, 0])
    images = torch.rand(1, 1, 2, 2)

    def is_certified(model):
        found = run(model, images, [0])
        return bool(found.radius > 0 if method == "lipschitz" else found.certified)

    assert is_certified(model)
    with pytest.raises(PatchwashError, match="NaN"):
        run(model, images * value, [0])
    for name in "0.weight", "0.bias", "1.weight", "1.running_mean":
        broken = copy.deepcopy(model)
        broken.state_dict()[name].fill_(value)
        assert broken.eval()(images).isnan().any()
        with suppress(PatchwashError):
            assert not is_certified(broken)
