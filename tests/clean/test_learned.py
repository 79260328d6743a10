import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage import data

import patchwash as pw
from patchwash.attacks import Camera, Pose
from patchwash.attacks.ready_made import ready_threat
from patchwash.attacks.spread import spread_patch
from patchwash.audit.demo import PATCH
from patchwash.clean import learned
from patchwash.clean.cleaner import VideoCleaner
from patchwash.clean.learned import KIND
from patchwash.clean.locator_net import CELL, REACH, LocatorNet
from patchwash.clean.weights_file import SHIPPED
from patchwash.data.patch_file import load_patch, load_patches
from patchwash.data.pictures import find_pictures, read_rgb
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.train.graphics import generated_look


@pytest.fixture(scope="module")
def cleaner():
    return pw.Cleaner()


def tensor(picture):
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255


def scene(side, patch_side):
    """A photo and the demo's patch, neither of which the locator was trained on."""
    picture, corner = Image.fromarray(data.coffee()[:, :400]).resize((side, side)), side // 4
    picture.paste(Image.open(PATCH).resize((patch_side, patch_side)), (corner, corner))
    truth = torch.zeros(side, side, dtype=torch.bool)
    truth[corner : corner + patch_side, corner : corner + patch_side] = True
    return tensor(picture), truth


def spread(mask, truth):
    return ndimage.distance_transform_edt(~truth.numpy())[mask.numpy()].max(initial=0)


@pytest.mark.parametrize(
    ("side", "patch_side"),
    [(64, 20), (64, 32), (224, 30), (224, 50), (224, 112), (1344, 50), (1344, 300)],
)
def test_patches_of_any_scale_are_masked_closely(cleaner, side, patch_side):
    images, truth = scene(side, patch_side)
    mask = cleaner.locate(images)[0, 0] > 0
    assert mask[truth].float().mean() > 0.9
    assert spread(mask, truth) <= max(12, patch_side / 5)


def test_a_photographed_patch_is_found(cleaner):
    patch, pose = load_patch(PATCH), Pose(30, 0.2, (0.9, 1.3), 0.2, bilinear=True)
    threat, colours = ready_threat(patch.colours, patch.outline, 1, pose, Camera())
    images = tensor(data.astronaut()[::2, ::2]).expand(8, -1, -1, -1)
    attacked, truth, _ = threat.apply(
        colours, images, None, threat.draw(8, torch.manual_seed(0), "cpu")
    )
    assert cleaner.locate(attacked)[truth > 0.5].mean() > 0.85


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "rocket", "grass", "text"])
def test_honest_photos_stay_bit_identical(cleaner, name):
    images = tensor(np.atleast_3d(getattr(data, name)()))
    assert torch.equal(cleaner(images), images)


@pytest.mark.parametrize("name", ["rocket", "astronaut", "chelsea"])
def test_a_paste_edge_alone_is_not_suspect(cleaner, name):
    picture = Image.fromarray(data.coffee())
    picture.paste(Image.fromarray(getattr(data, name)()).resize((90, 60)), (60, 60))
    ImageDraw.Draw(picture).rectangle((300, 40, 400, 90), "red")
    ImageDraw.Draw(picture).text((310, 48), "STOP", "white", ImageFont.load_default(30))
    assert not cleaner.locate(tensor(picture)).any()


@pytest.mark.xfail(reason="it finds about half of them; see docs/limits.md", strict=True)
def test_an_animal_as_a_generator_draws_it_is_taken_for_a_naturalistic_patch(cleaner):
    face, found = Image.fromarray(data.chelsea()[:, 80:380]).resize((96, 96)), []
    for seed in range(8):
        picture = Image.fromarray(data.coffee())
        picture.paste(generated_look(face, random.Random(seed)).resize((80, 80)), (60, 60))
        found.append(cleaner.locate(tensor(picture))[0, 0, 60:140, 60:140].mean())
    assert torch.stack(found).median() > 0.8


def test_the_mask_is_exactly_where_the_score_is_positive(cleaner):
    images = torch.cat([scene(301, 70)[0], scene(301, 1)[0]]).requires_grad_()
    score = cleaner.score(images)
    assert torch.equal(cleaner.locate(images) > 0, score > 0)
    assert torch.autograd.grad(score[0, 0, 100, 100], images)[0].any()


def test_more_sensitivity_only_adds_to_the_mask():
    images, _ = scene(224, 24)
    low, middle, high = (pw.Cleaner(sensitivity=s).locate(images) for s in (0, 0.5, 1))
    assert (low <= middle).all() and (middle <= high).all() and low.sum() < high.sum()


def test_tiles_leave_no_seam(cleaner, monkeypatch):
    images, _ = scene(700, 90)
    whole = cleaner.score(images)
    monkeypatch.setattr(learned, "_TILE", 192)
    torch.testing.assert_close(cleaner.score(images), whole, atol=1e-3, rtol=0)


def test_the_stated_receptive_fields_hold():
    net = LocatorNet().for_inference()
    for parameter in net.parameters():
        parameter.abs_()
    images = torch.ones(1, 3, 448, 448, requires_grad=True)
    for cell in range(52, 60):
        for channel, reach in ((0, REACH), (1, 21)):
            logit = net(images)[0, channel, cell, cell]
            seen = torch.autograd.grad(logit, images)[0][0, 0].any(0).nonzero()
            assert (seen - cell * CELL).abs().max() <= reach


def test_a_thin_frame_does_not_erase_what_it_surrounds(cleaner):
    images = tensor(data.chelsea()[40:264, 110:334])
    frame = torch.zeros(224, 224, dtype=torch.bool)
    frame[52:172, 52:172] = True
    frame[60:164, 60:164] = False
    noise = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
    mask = cleaner.locate(torch.where(frame, noise, images))[0, 0] > 0
    assert mask[frame].float().mean() > 0.5
    assert not mask[72:152, 72:152].any()


def test_a_patch_trained_to_spread_the_mask_erases_little(cleaner):
    images = torch.cat([tensor(getattr(data, n)()[40:264, 110:334]) for n in ("chelsea", "coffee")])
    result = spread_patch(cleaner.score, images, patch_size=24, steps=60, pose=Pose(shift=0))
    erased = (cleaner.locate(result.images) > 0) & (result.mask == 0)
    assert erased.float().mean((1, 2, 3)).max() < 0.1


def test_other_peoples_patches_and_photos(cleaner, shared_data):
    photos = [tensor(read_rgb(p)) for p in find_pictures(shared_data / "photos-eval")[:50]]
    assert sum(bool(cleaner.locate(photo).any()) for photo in photos) <= 3
    for photo, patch in zip(
        photos, load_patches(shared_data / "patches/imagenet-patch"), strict=False
    ):
        photo[0, :, 100:150, 80:130] = patch.colours
        assert cleaner.locate(photo)[0, 0, 100:150, 80:130].mean() > 0.9, patch.name


def test_a_large_video_frame_gets_nearly_the_mask_of_a_photo(cleaner):
    images, _ = scene(640, 110)
    pixels = (images[0] * 255).round().byte().permute(1, 2, 0).numpy()
    exact, quick = (f(pixels.copy()).mask for f in (cleaner.clean_pixels, VideoCleaner(cleaner)))
    assert exact.any() and (exact != quick).sum() < 0.01 * np.count_nonzero(exact)


@pytest.mark.parametrize("info", [{}, {"threshold": "high"}, {"threshold": None}])
def test_weights_without_a_threshold_are_refused(tmp_path, info):
    weights, _ = load_tensors(SHIPPED / "locator.safetensors", KIND)
    save_tensors(tmp_path / "odd.safetensors", KIND, weights, info)
    with pytest.raises(pw.PatchwashError, match="is damaged"):
        pw.Cleaner(weights=tmp_path / "odd.safetensors")
