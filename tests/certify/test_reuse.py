from itertools import combinations

import pytest
import torch
from torch import nn

from patchwash.certify import passes, patch_cleanser
from patchwash.certify.masks import mask_grid
from patchwash.certify.reuse import SharedFeatures
from patchwash.models.classifier import Classifier
from patchwash.models.quick.fold import fold_batch_norm

GRID = mask_grid(30, 37, 4, 3)
COLOR = torch.tensor([0.2, 0.5, 0.9]).view(3, 1, 1)
PAIRS = list(combinations(range(9), 2))


class Branches(nn.Module):
    """One of each kind of step, with an ordinary tail."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(3))
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, (3, 5), padding=(1, 2)), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1)
        )
        self.residual = nn.Sequential(nn.Conv2d(4, 4, 3, padding=2, dilation=2), nn.ReLU(True))
        self.side = nn.Conv2d(4, 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(6)
        self.tail = nn.Sequential(nn.Conv2d(6, 6, 3, 2), nn.Conv2d(6, 6, 3, groups=3))
        self.head = nn.Linear(6 * 5 * 7, 5)
        for norm in self.norm, self.stem[1]:
            norm.running_mean.normal_()

    def forward(self, x):
        x = self.stem((x - self.mean.view(1, 3, 1, 1)) / 0.2)
        x = torch.cat([x + self.residual(x), self.side(torch.relu(x))], 1)
        return self.head(self.tail(self.norm(x)).view(x.size(0), -1))


class Unusual(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.conv = middle, nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        return self.middle(self.conv(x)).flatten(1)[:, ::97]


def changes_in_place(x):
    x.clamp_(max=0.1)
    return x * 2


def adds_to_an_alias(x):
    alias = x
    alias += 1  # a trace records `alias + 1`, which leaves x alone
    return x


def masked(image, sets):
    images = image.repeat(len(sets), 1, 1, 1)
    for copy, masks in zip(images, sets, strict=True):
        for mask in masks:
            copy[:, GRID[mask]] = COLOR.view(3, 1)
    return images


@pytest.fixture(autouse=True)
def share_on_small_images(monkeypatch):
    monkeypatch.setattr(passes, "_SHARING_RANGE", range(2**20))
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("depth", [2, 4])
def test_shared_features_give_the_models_logits(depth, onednn, monkeypatch):
    if not onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    model = Branches().eval()
    shared = SharedFeatures(fold_batch_norm(model), GRID, COLOR, depth)
    for image in torch.rand(2, 3, 30, 37):
        shared.load(image)
        for size in range(1, depth + 1):
            sets = list(combinations(range(9), size))
            torch.testing.assert_close(shared(sets), model(masked(image, sets)), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "middle",
    [
        changes_in_place,
        adds_to_an_alias,
        lambda x: x if x.sum() > -1e9 else -x,
        lambda x: x * torch.arange(37.0),
        lambda x: x * x.mean((2, 3), keepdim=True),
        lambda x: torch.cat([x, x + 1], 2),
        nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.GroupNorm(1, 3),
    ],
)
def test_unusual_models_keep_their_logits(middle):
    model, image = Unusual(middle).eval(), torch.rand(3, 30, 37)
    run = passes.MaskedPasses(model, GRID, COLOR, 2)
    run.load(image)
    torch.testing.assert_close(run(PAIRS), model(masked(image, PAIRS)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("gap", "redone"), [(1e-6, True), (1, False)])
def test_only_near_ties_go_to_the_real_model(gap, redone):
    model, image = Branches().eval(), torch.rand(3, 30, 37)
    model.head.weight[1] = model.head.weight[0]
    model.head.bias[:2] = torch.tensor([9, 9 + gap])
    run, real = passes.MaskedPasses(model, GRID, COLOR, 2), []
    run.load(image)
    model.register_forward_hook(lambda _, __, logits: real.append(logits))
    logits = run(PAIRS)
    assert [len(found) for found in real] == [1] * len(PAIRS) * redone
    assert not redone or logits.equal(torch.cat(real))


@pytest.mark.parametrize("patches", [1, 2])
def test_sharing_changes_no_result(patches, monkeypatch):
    model, images = Branches().eval(), torch.rand(8, 3, 30, 37)
    labels = model(images).argmax(1)
    with torch.inference_mode():
        fast = patch_cleanser(
            model, images.clone(), labels, 2, masks_per_side=3, patch_count=patches
        )
    monkeypatch.setattr(passes, "_SHARING_RANGE", ())
    plain = patch_cleanser(model, images, labels, 2, masks_per_side=3, patch_count=patches)
    assert fast.prediction.equal(plain.prediction)
    assert fast.certified.equal(plain.certified)


def test_a_loaded_classifier_shares_its_convolutions():
    model = Classifier(Branches(), mean=(0.4, 0.5, 0.6), fixed_size=(30, 37), channels=3)
    shared, image = SharedFeatures(fold_batch_norm(model), GRID, COLOR, 2), torch.rand(3, 30, 37)
    shared.load(image)
    torch.testing.assert_close(shared(PAIRS), model(masked(image, PAIRS)), atol=1e-5, rtol=0)
    assert "net_residual_0" in map(str, shared._tables)
