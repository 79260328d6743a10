import pytest
import torch
from skimage import data
from torch import nn

import patchwash as pw
from patchwash.attacks import Pose
from patchwash.attacks.spread import spread_patch
from patchwash.scene.printing import total_variation


def linear(side=32, classes=5, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(3 * side * side // 4, classes))
    model[2].weight.data *= 10
    model[2].bias.data = -0.5 * model[2].weight.data.sum(1)
    return model


def photos(model, count=12, side=32):
    cat = torch.from_numpy(data.chelsea()).permute(2, 0, 1) / 255
    images = torch.stack([cat[:, 9 * i :: 4, 15 * i :: 4][:, :side, :side] for i in range(count)])
    return images, model(images).argmax(1)


def test_a_universal_patch_works_on_images_that_it_never_saw():
    model = linear()
    images, labels = photos(model)
    pose = Pose(shift=0)
    trained = pw.attacks.universal_patch(
        model, images[:6], labels[:6], target=3, patch_size=16, steps=60, pose=pose
    )
    assert trained.patch.shape == (3, 16, 16)
    assert torch.equal(trained.patch, (trained.patch * 255).round() / 255)
    pasted = pw.attacks.paste_patch(
        model, images[6:], labels[6:], trained.patch, target=3, pose=pose
    )
    assert pasted.success.all()


def test_an_ensemble_is_fooled_as_a_whole():
    models = [linear(seed=0), linear(seed=1)]
    images, labels = photos(models[0])
    result = pw.attacks.lavan(models, images, labels, target=2, patch_size=20)
    assert result.success.all()
    assert all((model(result.images).argmax(1) == 2).all() for model in models)


def test_several_patches_share_the_area():
    model = linear()
    result = pw.attacks.lavan(
        model, *photos(model), patch_size=13, patch_count=4, pose=Pose(grid=True), steps=1
    )
    assert result.patch.shape == (12, 4, 3, 6, 6)
    assert (result.mask.sum((1, 2, 3)) == 4 * 36).all()


def test_round_and_free_shapes_change_only_their_own_pixels():
    model = linear()
    images, labels = photos(model)
    disc = pw.attacks.lavan(model, images, labels, patch_size=20, shape="round", steps=1)
    assert disc.mask[0].sum() == pytest.approx(torch.pi * 100, rel=0.02)
    stickers = torch.zeros(32, 32)
    stickers[4:8, 6:26] = stickers[22:26, 6:26] = 1
    result = pw.attacks.lavan(model, images, labels, shape=stickers, target=1)
    assert torch.equal((result.images != images).any(1).any(0), stickers.bool())


def test_smoothness_and_printability_terms_do_what_they_say():
    model = linear()
    images, labels = photos(model)

    def patch(**options):
        options |= {"target": 0, "patch_size": 16, "steps": 40}
        return pw.attacks.universal_patch(model, images, labels, **options).patch[None]

    rough = total_variation(patch())
    assert total_variation(patch(tv_weight=100)) < rough / 2
    assert total_variation(patch(smooth=4)) < rough
    printable = patch(print_weight=1000, palette=((0.8, 0.2, 0.2),))
    assert printable.mean((0, 2, 3)).tolist() == pytest.approx([0.8, 0.2, 0.2], abs=0.03)


class Rounding(nn.Module):
    def forward(self, images):
        return (images * 8).round() / 8


def test_bpda_passes_a_step_that_has_no_gradient():
    model = linear()
    images, labels = photos(model)
    options = {"target": 4, "patch_size": 20, "defense": Rounding()}
    assert pw.attacks.lavan(model, images, labels, **options).success.all()
    with pytest.raises(pw.attacks.GradientError):
        pw.attacks.lavan(model, images, labels, through="gradient", **options)


def test_stealth_hides_from_tvr_and_scattered_pieces_lift_its_fence():
    model, cleaner = linear(64), pw.Cleaner("tvr")
    images, labels = photos(model, 4, 64)

    def found(**options):
        options = {"target": 0, "patch_size": 16, "steps": 30, "pose": Pose(shift=0), **options}
        result = pw.attacks.universal_patch(
            nn.Sequential(cleaner, model), images, labels, **options
        )
        return (cleaner.locate(result.images) * result.mask).sum() / result.mask.sum()

    assert found(through="bypass") > 0.9
    assert found(stealth=100) < 0.1
    assert found(through="bypass", patch_count=16, pose=Pose(shift=0, grid=True)) < 0.2


def test_the_search_counts_and_obeys_its_queries():
    model, passes = linear(), []
    images, labels = photos(model)
    model.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    result = pw.attacks.patch_search(model, images, labels, patch_size=6, queries=25)
    assert result.queries.sum() == sum(passes)
    assert result.queries.max() == 25


def test_whole_image_eot_survives_transformations_and_lab_keeps_it_close():
    torch.manual_seed(0)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[2].weight.data = torch.tensor([[20.0, -20, 0], [-20, 20, 0]])
    images, labels = photos(model, 3)
    free, close = (
        pw.attacks.eot_image(model, images, labels, eps=0.4, steps=25, samples=2, lab_weight=weight)
        for weight in (0, 10)
    )
    assert (free.survival == 1).all()
    assert (close.images - images).norm() < (free.images - images).norm() / 3


def test_a_spreading_patch_raises_the_score_around_it():
    def score(images):
        return nn.functional.avg_pool2d(images[:, :1], 9, 1, 4) * 20 - 8

    images = torch.full((1, 3, 32, 32), 0.3)
    result = spread_patch(score, images, patch_size=8, steps=20, pose=Pose(shift=0))
    assert (score(images) <= 0).all()
    assert (score(result.images) > 0).sum() > 2 * 64
