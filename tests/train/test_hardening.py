import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

import patchwash as pw
from patchwash.certify.masks import mask_grid
from patchwash.models.nets.small_nets import small_cnn, small_mlp
from patchwash.train import FgsmLoss, MaskedLoss, PatchLoss, PgdLoss, batches, checkpoint, fit, muon
from patchwash.train import cross_entropy as plain
from patchwash.train.quick_pass import quick_logits

QUICK = {"batch_size": 32, "learning_rate": 0.01}
LOSSES = [plain, FgsmLoss(0.1), PgdLoss(0.1, 3), PgdLoss(1, 3, "l2"), PatchLoss(3), MaskedLoss(3)]


@pytest.fixture(autouse=True)
def seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("patchwash.train.quick_pass.has_fast_bfloat16", lambda device: False)


def noise(count=40, channels=1):
    return torch.rand(count, channels, 8, 8), torch.arange(count) % 2


def busy_net():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(True)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(256, 2)),
    )


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


class Flipping(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels, self.reads = images, labels, 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.reads += 1
        image = self.images[index]
        return image.flip(2) if random.random() < 0.5 else image, self.labels[index]


@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: type(loss).__name__)
def test_a_loss_leaves_no_trace_but_its_one_real_pass(loss):
    model, (images, labels) = busy_net(), noise()
    model[6].eval()
    model[0].bias.requires_grad_(False)
    before, state = images.clone(), [module.training for module in model.modules()]
    value = loss(model, images, labels)
    assert value.shape == () and torch.equal(images, before)
    assert model[1].num_batches_tracked == 1
    assert [module.training for module in model.modules()] == state
    assert all(each.grad is None for each in model.parameters())
    value.backward()
    assert [each.grad is None for each in model.parameters()] == [False, True] + [False] * 6
    with torch.no_grad():
        assert loss(model, images, labels, progress=0.0).isfinite()


@pytest.mark.parametrize("loss", LOSSES[1:], ids=lambda loss: type(loss).__name__)
def test_losses_work_in_bfloat16(monkeypatch, loss):
    model, (images, labels) = busy_net().eval(), noise(8)
    exact = loss(model, images, labels)
    monkeypatch.setattr("patchwash.train.quick_pass.has_fast_bfloat16", lambda device: True)
    value = loss(model, images, labels)
    value.backward()
    assert value.dtype == torch.float32 and abs(value - exact) < 0.05
    assert model[0].weight.grad.any()


def test_attacks_reach_the_optimum_of_a_linear_model():
    model, (images, labels) = nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), noise(channels=3)
    uphill = (model[1].weight[1 - labels] - model[1].weight[labels]).view_as(images).detach()
    found = PgdLoss(0.1, 3).attack(model, images, labels)
    torch.testing.assert_close(found, (images + 0.1 * uphill.sign()).clamp(0, 1))

    middle = 0.25 + images / 2
    change = PgdLoss(0.5, 10, "l2").attack(model, middle, labels) - middle
    torch.testing.assert_close(change, 0.5 * uphill / uphill[0].norm(), atol=2e-3, rtol=0)

    found = PatchLoss(3).attack(model, middle, labels)
    changed = found != middle
    assert torch.equal(found[changed], (uphill > 0).float()[changed])
    assert (changed.sum((2, 3)) == 9).all() and (changed.any(2).sum(2) == 3).all()
    assert len(changed.flatten(1).unique(dim=0)) > 15


def test_fgsm_starts_at_random_and_the_budget_warms_up():
    model, (images, labels) = busy_net(), noise()
    one, other = (FgsmLoss(0.1).attack(model, images, labels) for _ in range(2))
    assert not torch.equal(one, other)
    assert (one - images).abs().max() == pytest.approx(0.1, abs=1e-6)
    early = PgdLoss(0.1).attack(model, images, labels, progress=0.02)
    assert (early - images).abs().max() == pytest.approx(0.02, abs=1e-6)


def test_masked_images_are_those_that_patch_cleanser_certifies_on():
    model, seen = busy_net(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    MaskedLoss(2, 3, mask_color=1)(model, torch.zeros(600, 1, 8, 8), torch.zeros(600).long())
    grid = mask_grid(8, 8, 2, 3).flatten(1)
    pairs = (grid[:, None] | grid).flatten(0, 1).unique(dim=0)
    assert torch.equal(seen[0].flatten(1).unique(dim=0), pairs.float())


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize(
    "stem",
    [(4, 2, 1), ((3, 2), (1, 3), (0, 2)), (3, 2, 0, 2), (3, 1, "same"), (3, 2, 1, 1, 3)],
    ids=str,
)
def test_quick_gradients_are_torchs(stem, learns):
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, *stem), nn.ReLU(True), nn.Conv2d(6, 4, 1), nn.ReLU()),
        *(nn.Flatten(), nn.LazyLinear(3)),
    ).double()
    images = torch.rand(2, 3, 9, 12).double().requires_grad_()
    model(images)
    inputs = [images, *(model.parameters() if learns else ())]
    model.requires_grad_(learns)
    ours = torch.autograd.grad(quick_logits(model, images).square().sum(), inputs)
    torch.testing.assert_close(ours, torch.autograd.grad(model(images).square().sum(), inputs))


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_muon_is_torchs(shape):
    ours, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = [
        muon.Muon([ours], {"lr": 0.1}),
        torch.optim.Muon([theirs], 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def two_cues():
    """The class shows faintly in every pixel, and brightly in four, but those lie at times."""
    labels = torch.arange(512) % 2
    images = 0.12 * labels.view(-1, 1, 1, 1) + 0.02 * torch.rand(512, 1, 12, 12)
    shown = labels ^ (torch.arange(512) % 7 == 0)
    images[:, 0, 5:7, 5:7] = shown.float().view(-1, 1, 1)
    return images, labels


def test_pgd_training_drops_the_faint_cue():
    def survivors(loss):
        fit(model := small_mlp((1, 12, 12), 2), two_cues(), loss, epochs=6, **QUICK)
        return 1 - pw.attacks.pgd(model, *two_cues(), eps=0.15, steps=10).success.float().mean()

    assert survivors(plain) < 0.1 and survivors(PgdLoss(0.15)) > 0.8


def test_masked_training_raises_certified_accuracy():
    (images, labels), model, certified = two_cues(), small_mlp((1, 12, 12), 2), []
    for loss in (plain, MaskedLoss(4)):
        fit(model, (images, labels), loss, epochs=6, **QUICK)
        result = pw.certify.patch_cleanser(model, images[:10], labels[:10], 4)
        certified.append(result.certified.float().mean())
    assert certified[0] < 0.6 and certified[1] > 0.8


def test_a_stopped_run_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_SAVES", 0)
    data, straight, output = Flipping(*noise(20)), busy_net(), tmp_path / "net.safetensors"
    stopped, settings = copy.deepcopy(straight), {"epochs": 3, "batch_size": 8, "seed": 3}
    fit(straight, data, PgdLoss(0.1), **settings)

    def stop(done, total, label):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(stopped, data, PgdLoss(0.1), output=output, on_progress=stop, **settings)
    with pytest.raises(pw.PatchwashError, match=r"other settings \(loss\)"):
        fit(stopped, data, PgdLoss(0.2), output=output, **settings)
    steps = []
    settings["on_progress"] = lambda done, *_: steps.append(done)
    fit(stopped, data, PgdLoss(0.1), output=output, **settings)
    assert steps == [5, 6, 7, 8, 9] and same_weights(straight, stopped)
    assert list(tmp_path.iterdir()) == [output]


def test_fit_restores_modes_layout_and_random_state():
    model, data = busy_net().eval(), noise()
    model[0].requires_grad_(False)
    before, states = copy.deepcopy(model), (torch.get_rng_state(), random.getstate())
    with torch.no_grad():
        fit(model, data, PgdLoss(0.1), epochs=2)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert not any(module.training for module in model.modules())
    assert all(each.is_contiguous() and each.grad is None for each in model.parameters())
    assert same_weights(model[0], before[0]) and not same_weights(model[3], before[3])
    assert model[1].num_batches_tracked == 2


def test_inference_mode_neither_stops_training_nor_spoils_the_model():
    model, data, losses = busy_net(), noise(), (PgdLoss(0.1), PatchLoss(2))
    expected = copy.deepcopy(model)
    fit(expected, data, losses[0], epochs=1)
    with torch.inference_mode():
        inside = tuple(each.clone() for each in data)
        fit(model, inside, losses[0], epochs=1)
        assert same_weights(model, expected)
        assert all(loss(model.eval(), *inside) > 0 for loss in losses)
    plain(model, *data).backward()
    assert all(each.grad is not None for each in model.parameters())


def test_no_batch_is_a_single_image():
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 2))
    fit(model, noise(5), epochs=1, batch_size=2)
    assert model[1].num_batches_tracked == 2


def test_float16_weights_are_refused_before_they_turn_to_nan():
    model = small_mlp((1, 8, 8), 2).half()
    before = copy.deepcopy(model)
    with pytest.raises(pw.PatchwashError, match="float16"):
        fit(model, noise())
    assert same_weights(model, before)


def test_each_epoch_sees_every_image_once_whether_held_or_streamed(monkeypatch):
    images, labels = noise(21)
    images[:, 0, 0, 0] = labels.float()

    def seen():
        found = []

        def loss(model, batch, classes, progress):
            assert len(batch) == 7 and torch.equal(batch[:, 0, 0, 0].long(), classes)
            found.append(batch)
            return plain(model, batch, classes)

        fit(busy_net(), list(zip(images, labels, strict=True)), loss, epochs=2, batch_size=10)
        return torch.cat(found)

    held = seen()
    monkeypatch.setattr(batches, "_MOST_BYTES_HELD", 0)
    assert torch.equal(held, seen()) and not torch.equal(held[:21], held[21:])
    assert all(torch.equal(epoch.unique(dim=0), images.unique(dim=0)) for epoch in held.split(21))


def test_augmentation_is_drawn_again_in_each_epoch():
    reads = []
    for epochs in (1, 3):
        fit(busy_net(), data := Flipping(*noise(30)), epochs=epochs)
        reads.append(data.reads)
    assert reads[1] - reads[0] == 60


def test_any_module_trains(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(1, 4, 1), nn.Conv2d(4, 4, 3, padding=1)
            self.again = self.second

        def forward(self, images):
            features = self.again(self.second(self.first(images)))
            return features.view(len(images), -1)[:, :64].view_as(images)

    def error(model, images, labels, progress=1.0):
        return functional.mse_loss(model(images), images)

    model, data = Tied(), noise()
    before = error(model, *data)
    fit(model, data, error, epochs=15, output=tmp_path / "tied.safetensors", **QUICK)
    assert error(model, *data) < before / 3
    with pytest.raises(pw.PatchwashError, match="N x classes"):
        fit(model, data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, d: fit(m, d, lambda *each: plain(*each) * torch.nan), "nan .* at step 1 of"),
        (lambda m, d: fit(m, d, lambda *each: (plain(*each) * 0).sqrt()), "gradient nan"),
        (lambda m, d: fit(m, d, lambda m, x, *_: m(x)), "one number"),
        (lambda m, d: fit(m.requires_grad_(False), d), "no weights to train"),
        (lambda m, d: fit(m, (d[0], d[1] + 1)), "count from 1"),
        (lambda m, d: fit(m, (d[0] * 255, d[1])), "divide by 255"),
        (lambda m, d: fit(m, d, nn.CrossEntropyLoss()), "loss must take"),
        (lambda m, d: fit(m, d, PgdLoss), "loss must take"),
        (lambda m, d: fit(m, d, "pgd"), "loss must take"),
        (lambda m, d: fit(m, d, epochs=0), "epochs must be"),
        (lambda m, d: fit(m, d, output="net.pt"), "safetensors"),
        (lambda m, d: pw.train.save_classifier(m, "net.pt"), "safetensors"),
        (lambda m, d: fit(m, d, PatchLoss(9)), "does not fit"),
        (lambda m, d: PgdLoss(8), "8/255"),
        (lambda m, d: PgdLoss(0.1, norm="l1"), "unknown norm"),
        (lambda m, d: MaskedLoss(0), "patch_size"),
    ],
)
def test_faults_are_named_before_any_weight_changes(call, message):
    model = small_mlp((1, 8, 8), 2)
    before = copy.deepcopy(model)
    with pytest.raises(pw.PatchwashError, match=message):
        call(model, noise())
    assert same_weights(model, before)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 28, 28), (3, 2, 75), (3, 33, 17), (3, 224, 224)])
def test_small_nets_fit_any_shape(shape):
    for net in (small_cnn(shape, 7), small_mlp(shape, 7)):
        assert net(torch.rand(2, *shape)).shape == (2, 7)
        assert {type(layer) for layer in net} <= {nn.Conv2d, nn.ReLU, nn.Flatten, nn.Linear}
