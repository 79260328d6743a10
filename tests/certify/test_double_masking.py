import copy
import math
from collections import Counter
from itertools import combinations, product

import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.certify import PatchCleanser, patch_cleanser
from patchwash.certify.masks import mask_grid

COLOR = (0.25, 0.5, 0.75)


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.seen = function, []

    def forward(self, images):
        self.seen.append(images)
        return self.function(images)


def coarse_model(shape, lead):
    """Whole-number logits, so that ties are common and no batch rounds differently."""
    weights = torch.randint(-1, 2, (math.prod(shape), 3)).float()
    bias = torch.tensor([0, lead, 0])
    return Formula(lambda x: ((x * 4).round().flatten(1) @ weights / 8).round() + bias)


def spans(side, patch, count):
    stride = math.ceil((side - patch + 1) / count)
    size = patch + stride - 1
    starts = sorted({min(i * stride, side - size) for i in range(count)})
    return [slice(start, start + size) for start in starts]


def brute_force(model, image, label, patch, count, patches):
    """The paper's algorithms 1 and 2, a pass at a time. Also says which case decided."""
    boxes = list(product(*(spans(side, patch, count) for side in image.shape[1:])))
    masks = list(combinations(boxes, min(patches, len(boxes))))

    def classify(hidden):
        masked = image.clone()
        for rows, columns in hidden:
            masked[:, rows, columns] = torch.tensor(COLOR).view(3, 1, 1)
        return int(model(masked[None]).argmax())

    table = [[classify(a + b) for b in masks] for a in masks]
    certified = all(vote == label for row in table for vote in row)
    first = [table[i][i] for i in range(len(masks))]
    tally = Counter(first)
    majority = min(tally, key=lambda vote: (-tally[vote], vote))
    for vote, row in zip(first, table, strict=True):
        if vote != majority and set(row) == {vote}:
            return vote, certified, "dissenter"
    return majority, certified, "unanimous" if len(tally) == 1 else "majority"


@pytest.mark.parametrize(("patches", "trials", "most_masks"), [(1, 150, 3), (2, 100, 2)])
def test_equals_brute_force(patches, trials, most_masks):
    torch.manual_seed(patches)
    cases = set()
    for trial in range(trials):
        shape = (3, *torch.randint(4, 9, (2,)).tolist())
        patch, count = 1 + trial % 3, most_masks - (trial % 7 == 0)
        model, images = coarse_model(shape, trial % 5), torch.rand(2, *shape)
        defense = PatchCleanser(
            model, patch, mask_color=COLOR, masks_per_side=count, patch_count=patches, batch_size=5
        )
        result = defense.certify(images, [1, 1])
        assert defense(images).argmax(1).equal(result.prediction)
        for image, *found in zip(images, result.prediction, result.certified, strict=True):
            *expected, case = brute_force(model, image, 1, patch, count, patches)
            assert found == expected
            cases.add((case, expected[1]))
    assert len(cases) == 4  # each way to decide, and unanimity with and without a certificate


def test_masks_cover_every_position():
    for height, width, patch, count in product((5, 12), (5, 7, 17), range(1, 6), (1, 2, 3, 6, 20)):
        grid = mask_grid(height, width, patch, count)
        inside = grid.unfold(1, patch, 1).unfold(2, patch, 1).flatten(3).all(3)
        assert inside.any(0).all()
        assert len(grid) <= count**2


def test_the_papers_grid():
    assert mask_grid(224, 224, 32, 6).sum((1, 2)).tolist() == [64 * 64] * 36


@pytest.mark.parametrize("patches", [1, 2])
def test_certified_prediction_survives_every_placement(patches):
    # A bright or dark pixel takes this model over, so every placement fools it undefended.
    def logits(x):
        low, high = x.flatten(1).aminmax(dim=1)
        return torch.stack([10 * (0.2 - low), low * 0, 10 * (high - 0.8)], 1)

    torch.manual_seed(0)
    model, image = Formula(logits), 0.3 + 0.4 * torch.rand(1, 1, 5, 6)
    defense = PatchCleanser(model, 2, masks_per_side=3 if patches == 1 else 2, patch_count=patches)
    assert defense.certify(image, [1]).certified.item()
    attacked = []
    for places in combinations(product(range(4), range(5)), patches):
        for content in (torch.zeros(2, 2), torch.ones(2, 2), torch.rand(2, 2).round()):
            attacked.append(image.clone())
            for top, left in places:
                attacked[-1][..., top : top + 2, left : left + 2] = content
    assert (model(torch.cat(attacked)).argmax(1) != 1).all()
    assert (defense(torch.cat(attacked)).argmax(1) == 1).all()


@pytest.mark.parametrize(("hidden_pixels", "prediction"), [(0, -1), (30, 0)])
def test_nan_never_certifies(hidden_pixels, prediction):
    def logits(x):  # argmax gives 0 with and without the NaN
        broken = (x == 0).flatten(1).sum(1, keepdim=True) > hidden_pixels
        return torch.tensor([1.0, 0.0]).where(~broken, torch.nan)

    images = torch.ones(1, 1, 8, 8)
    result = patch_cleanser(Formula(logits), images, [0], 2, 0.0, masks_per_side=3)
    assert (result.prediction.item(), result.certified.item()) == (prediction, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_near_tie_gets_the_same_vote_in_every_batch(dtype):
    def logits(x):  # as if kernels for larger batches rounded the other way
        rival = 1 + torch.finfo(dtype).eps * (1 if len(x) > 1 else -1)
        return x.new_tensor([1, rival]).expand(len(x), 2)

    images = torch.ones(1, 1, 8, 8, dtype=dtype)
    for batch_size in 1, 4, 16:
        defense = PatchCleanser(Formula(logits), 2, masks_per_side=3, batch_size=batch_size)
        assert defense.certify(images, [0]).certified.item()
        assert defense(images).argmax() == 0


def test_runs_each_pair_once_and_stops_early():
    model = Formula(lambda x: torch.tensor([1.0, 0.0]).expand(len(x), 2))
    for label, passes in [(0, 666), (1, 36)]:
        model.seen.clear()
        pw.certify.patch_cleanser(model, torch.ones(1, 1, 20, 20), [label], 3)
        assert sum(map(len, model.seen[2:])) == passes  # two passes first check the model


def test_grey_masks_take_the_colours_brightness():
    model = Formula(lambda x: x.flatten(1)[:, :2])
    patch_cleanser(model, torch.ones(1, 1, 6, 9), [0], 2, (1, 0, 0), masks_per_side=2)
    assert model.seen[-1].unique().tolist() == pytest.approx([0.299, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_uses_the_models_precision_and_leaves_no_trace(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout(), nn.Linear(108, 2))
    model.to(dtype)[1].eval()
    dtypes, before = set(), copy.deepcopy(model.state_dict())
    model.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype))
    images, random_state = torch.rand(2, 3, 6, 6), torch.get_rng_state()
    with torch.autocast("cpu", torch.float16):
        patch_cleanser(model, images, [0, 1], 2, masks_per_side=2)
        PatchCleanser(model, 2, masks_per_side=2)(images)
    assert dtypes == {dtype}
    assert [layer.training for layer in model] == [True, False, True, True]
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert torch.get_rng_state().equal(random_state)


def test_gradient_is_that_of_the_deciding_pass():
    model = Formula(lambda x: torch.stack([x.sum((1, 2, 3)), -x.sum((1, 2, 3))], 1))
    images = torch.ones(1, 1, 7, 7, requires_grad=True)
    logits = PatchCleanser(model, 2, mask_color=0.0, masks_per_side=2)(images)
    expected = torch.ones(1, 1, 7, 7)
    expected[..., :4, :4] = 0
    assert logits.tolist() == [[33, -33]]
    assert torch.autograd.grad(logits[0, 0], images)[0].equal(expected)


def test_empty_batch():
    result = patch_cleanser(nn.Flatten(), torch.empty(0, 3, 8, 8), [], 2)
    assert result.prediction.shape == result.certified.shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"patch_size": 9}, "does not fit"),
        ({"patch_size": 0}, "at least 1"),
        ({"patch_size": 2.5}, "whole number"),
        ({"patch_count": 3}, "1 or 2"),
        ({"patch_count": 2, "masks_per_side": 7}, "use fewer masks"),
        ({"mask_color": (124, 116, 104)}, "mask_color"),
        ({"labels": [0, 1]}, "one per image"),
        ({"labels": [-1]}, "192 classes"),
        ({"labels": [192]}, "192 classes"),
        ({"images": torch.full((1, 3, 8, 8), 255.0)}, "divide by 255"),
        ({"model": nn.Identity()}, "N x classes"),
        ({"model": nn.Conv2d(1, 1, 1)}, "fails on"),
        ({"model": Formula(lambda x: torch.rand(len(x), 9))}, "random"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"model": nn.Flatten(), "images": torch.ones(1, 3, 8, 8), "labels": [0], "patch_size": 2}
    with pytest.raises(pw.PatchwashError, match=message):
        patch_cleanser(**good | change)
