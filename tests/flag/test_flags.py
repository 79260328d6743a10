import copy
import math
import random
import struct

import numpy as np
import pytest
import torch
from scipy.stats import beta
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KernelDensity
from torch import nn

import patchwash as pw
from patchwash.flag.artifacts import Combined, Density, Uncertainty
from patchwash.flag.files import KINDS
from patchwash.flag.pixels import Blur, Pca

SHAPE = 1, 8, 8
every_kind = pytest.mark.parametrize("kind", KINDS)


def state_of(model):
    layers = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    weights = [(p.requires_grad, p.grad) for p in model.parameters()]
    values = [each.tolist() for each in model.state_dict().values()]
    return layers, weights, values, torch.get_rng_state().tolist(), random.getstate()


@every_kind
def test_the_model_is_left_as_it_was(kind, model, data):
    model = copy.deepcopy(model).train()
    before = state_of(model)
    flag = pw.train.fit_flag(kind, model, data, epochs=1 if kind == "subnetwork" else None)
    images = data[0][:4].clone().requires_grad_()
    flag.eval().score(images).sum().backward()
    pw.flag.evade(flag, data[0][:2], data[1][:2], eps=0.1, steps=1)
    assert state_of(model) == before
    assert images.grad.flatten(1).any(1).all() and images.grad.isfinite().all()


@every_kind
def test_false_alarms_hold_on_fresh_images(kind, flags, fresh):
    with flags[kind].seeded(0):
        assert 0 < flags[kind](fresh[0]).float().mean() <= 0.06
    assert flags[kind](fresh[0][:0]).shape == (0,)


@pytest.mark.parametrize(("count", "rate"), [(59, 0.05), (400, 0.05), (1500, 0.2)])
def test_the_threshold_is_the_lowest_with_95_percent_confidence(model, fresh, count, rate):
    flag = Blur(model, SHAPE)
    flag.calibrate(fresh[0][:count], rate)
    above = int(flag(fresh[0][:count]).sum())
    # The share of a distribution above an order statistic follows a beta law.
    assert (
        beta.sf(rate, above + 1, count - above)
        <= 0.05
        < beta.sf(rate, above + 2, count - above - 1)
    )


@every_kind
def test_files_keep_the_scores_and_refuse_another_model(kind, flags, model, fresh, tmp_path):
    pw.flag.save(flags[kind], path := tmp_path / "flag.safetensors")
    loaded = pw.flag.load(path, other := copy.deepcopy(model))
    with loaded.seeded(1), flags[kind].seeded(1):
        torch.testing.assert_close(loaded.score(fresh[0][:9]), flags[kind].score(fresh[0][:9]))
    other[0].bias.data += 1e-3
    with pytest.raises(pw.PatchwashError, match="other weights"):
        pw.flag.load(path, other)


@every_kind
def test_a_flag_loaded_and_calibrated_in_inference_mode_has_a_gradient(
    kind, flags, model, fresh, tmp_path
):
    pw.flag.save(flags[kind], path := tmp_path / "flag.safetensors")
    with torch.inference_mode():
        loaded = pw.flag.load(path, model)
        loaded.calibrate(fresh[0][:60].clone())
    images = fresh[0][:2].clone().requires_grad_()
    assert torch.autograd.grad(loaded.score(images).sum(), images)[0].any()


@every_kind
def test_a_damaged_file_is_refused_or_scores_the_same(kind, flags, model, fresh, tmp_path):
    pw.flag.save(flags[kind], path := tmp_path / "flag.safetensors")
    whole, pick, images, refused = path.read_bytes(), random.Random(0), fresh[0][:2], 0
    with flags[kind].seeded(0):
        expected = flags[kind].score(images)
    for trial in range(60):
        at = pick.randrange(min(600, len(whole)) if trial % 2 else len(whole))
        flipped = bytes([whole[at] ^ 1 << pick.randrange(8)])
        rest = flipped + whole[at + 1 :], b"", b"99999" + whole[at + 5 :], whole[at // 2 :]
        path.write_bytes(whole[:at] + pick.choice(rest))
        try:
            loaded = pw.flag.load(path, model)
        except pw.PatchwashError:
            refused += 1
            continue
        with loaded.seeded(0):
            torch.testing.assert_close(loaded.score(images), expected)
    assert refused > 50


def test_a_model_may_squeeze_its_only_image_away(model, fresh):
    squeezing = copy.deepcopy(model)
    squeezing.register_forward_hook(lambda module, inputs, logits: logits.squeeze())
    scores = (Blur(each, SHAPE).score(fresh[0][:1]) for each in (model, squeezing))
    assert torch.equal(*scores)


@torch.no_grad()
def test_density_agrees_with_scikit_learn_and_has_the_likeliest_bandwidth(model, data, fresh):
    flag, images = Density(model, SHAPE), fresh[0][:12]
    flag.learn([data])
    width, hidden = float(flag.bandwidth), model[:-1](data[0]).double()
    constant = hidden.shape[1] * math.log(width * math.sqrt(2 * math.pi))
    for image, score in zip(images.split(1), flag.score(images), strict=True):
        oracle = KernelDensity(bandwidth=width).fit(hidden[data[1] == model(image).argmax()])
        expected = -oracle.score_samples(model[:-1](image))[0] - constant
        assert float(score) == pytest.approx(expected, rel=1e-2)

    def likelihood(width):
        exponents = -(torch.cdist(hidden, hidden) ** 2) / (2 * width**2)
        exponents = exponents.where(data[1] == data[1][:, None], -torch.inf)
        return exponents.fill_diagonal_(-torch.inf).logsumexp(1).mean() - 12 * math.log(width)

    assert likelihood(width) > max(likelihood(0.9 * width), likelihood(1.1 * width))


def test_pca_agrees_with_scikit_learn(model):
    images = torch.rand(600, *SHAPE, generator=torch.Generator().manual_seed(0))
    flag = Pca(model, SHAPE)
    flag.learn((part, None) for part in images[:500].split(128))
    weak = PCA(whiten=True).fit(images[:500].flatten(1)).transform(images[500:].flatten(1))[:, 32:]
    expected = np.log(np.square(np.asarray(weak)).mean(1))
    np.testing.assert_allclose(flag.score(images[500:]), expected, atol=0.01)


def test_the_regression_agrees_with_scikit_learn(model):
    values = torch.randn(300, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([50, 1])
    values[200:] += torch.tensor([40, -1])
    flag = Combined(model, SHAPE)
    flag.weigh(values[:200], values[200:])
    oracle = LogisticRegression(C=np.inf).fit(values, torch.arange(300) >= 200)
    np.testing.assert_allclose(flag.weights, oracle.coef_[0], rtol=0.03)


@pytest.mark.parametrize(("place", "rate"), [(None, 0.5), (6, 0.2), (3, 0.3)])
def test_uncertainty_agrees_with_sampling_by_hand(model, fresh, place, rate):
    layers = list(copy.deepcopy(model))
    layers.insert(place or 6, dropout := nn.Dropout(rate))
    dropping, images = nn.Sequential(*layers).eval(), fresh[0][:3].clone().requires_grad_()
    flag = Uncertainty(dropping if place else model, SHAPE)
    assert (flag._last_rate is None) == (place == 3)
    before = state_of(dropping)
    with flag.seeded(0):
        variance = flag.score(images.repeat(100, 1, 1, 1)).exp().view(100, 3).mean(0)
    variance.sum().backward()
    assert state_of(dropping) == before and images.grad.any()
    dropout.train()
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        draws = dropping(images.repeat(5000, 1, 1, 1)).softmax(1).view(5000, 3, 3)
    torch.testing.assert_close(variance, draws.var(0).sum(1), rtol=0.35, atol=2e-4)


@every_kind
def test_large_oblong_colour_images_and_a_double_model_of_probabilities(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 5, 4), nn.Conv2d(4, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model, images = nn.Sequential(*layers, nn.Softmax(1)).double(), torch.rand(6, 3, 35, 44)
        flag = KINDS[kind](model, images.shape[1:])
    flag.learn([(images, torch.zeros(6).long())])
    if kind == "combined":
        flag.weigh(*flag.both(flag.see(images)).split(3))
    images = (1 - images[:2]).requires_grad_()
    flag.score(images).sum().backward()
    assert images.grad.isfinite().all() and images.grad.any()


def test_a_stopped_training_resumes_to_the_same_flag(model, data, fresh, tmp_path):
    def fit(**more):
        return pw.train.fit_flag("subnetwork", model, data, epochs=1, dynamic=True, **more)

    def stop(done, total, label):
        if label.startswith("Epoch") and done == 3:
            raise KeyboardInterrupt

    path, steps = tmp_path / "flag.safetensors", []
    with pytest.raises(KeyboardInterrupt):
        fit(output=path, on_progress=stop)
    with pytest.raises(pw.PatchwashError, match="other settings"):
        fit(output=path, layer="2")
    resumed = fit(output=path, on_progress=lambda done, *_: steps.append(done))
    assert steps[0] == 2 and list(tmp_path.iterdir()) == [path]
    torch.testing.assert_close(resumed.score(fresh[0][:9]), fit().score(fresh[0][:9]))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("svm", {}, "choose from subnetwork"),
        ("PCA", {"eps": 0.1}, "does not apply"),
        ("blur", {"false_alarms": 5}, "between 0 and 1"),
        ("blur", {"false_alarms": 0.001}, "at least 3003 images"),
        ("subnetwork", {"eps": 8}, "8/255"),
        ("subnetwork", {"sigma": 2}, "from 0 to 1"),
        ("subnetwork", {"layer": "conv"}, "such as 0, 1"),
        ("combined", {"eps": 1e-6}, "no attack succeeded"),
    ],
)
def test_bad_settings_are_named(model, data, kind, settings, message):
    with pytest.raises(pw.PatchwashError, match=message):
        pw.train.fit_flag(kind, model, data, **settings)


def test_bad_images_are_named(flags, fresh):
    with pytest.raises(pw.PatchwashError, match="fitted to images of 1 x 8 x 8"):
        flags["pca"](torch.rand(1, 1, 9, 9))
    with pytest.raises(pw.PatchwashError, match="at least 59"):
        flags["pca"].calibrate(fresh[0][:58])


def test_command(cli, data, tmp_path):
    for name, kind, values in (("images", 3, data[0][:, 0] * 255), ("labels", 1, data[1])):
        head = bytes([0, 0, 8, kind]) + np.array(values.shape, ">u4").tobytes()
        (tmp_path / f"train-{name}-idx{kind}-ubyte").write_bytes(
            head + values.byte().numpy().tobytes()
        )
    model = pw.train.new_classifier(tmp_path, "small-mlp")
    pw.train.fit(model, tmp_path, batch_size=32, output=(stored := tmp_path / "model.safetensors"))
    output = tmp_path / "flag.safetensors"
    command = "train", "flag", "--model", stored, "--data", tmp_path, "-o", output
    result = cli(*command, "--eps", "8/255", "--sigma", 0.5, "--epochs", 1)
    assert (result.status, result.out.strip()) == (0, str(output))
    assert pw.flag.load(output, model).kind == "subnetwork"
    assert "--overwrite" in cli(*command).err


def test_idx_files_calibrate_on_their_test_split(model, data, fresh, tmp_path):
    """Its images are noisier, so a threshold from the training split would flag them all."""
    noisier = fresh[0] + 0.03 * torch.randn(fresh[0].shape, generator=torch.manual_seed(0))
    noisier = (255 * noisier).round().byte()
    splits = {"train": ((255 * data[0]).round().byte(), data[1]), "t10k": (noisier, fresh[1])}
    for split, (images, labels) in splits.items():
        for kind, array in (("images-idx3", images[:, 0]), ("labels-idx1", labels.byte())):
            header = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
            (tmp_path / f"{split}-{kind}-ubyte").write_bytes(header + array.numpy().tobytes())

    def alarms(source):
        return (pw.train.fit_flag("pca", model, source).score(noisier / 255) > 0).float().mean()

    assert 0.02 < alarms(tmp_path) < 0.08
    assert alarms(tmp_path / "train-images-idx3-ubyte") > 0.9
