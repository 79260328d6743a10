"""Garments and logos, against a detector whose best attack is known."""

import copy
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.ops import masks_to_boxes

import patchwash as pw
from patchwash.attacks import Camera, ClothWarp, GradientError, garment, logo_3d, measure_garment
from patchwash.attacks.viewpoints import BINS, Director, Viewpoints
from patchwash.data.patch_file import load_patch
from patchwash.scene.panels import panel_mask, plain_texture
from patchwash.scene.studio import Studio
from patchwash.threats.layouts import Logo

from .blue_blind import SCREEN, BlueBlind

QUICK = {"size": 32, "steps": 3, "warm_up": 0, "batch_size": 2, "test_azimuths": 1}
QUICK |= {"poses": "standing", "builds": ["average", "slim"], "bfloat16": False}
FEW = {"size": 32, "azimuths": 3, "poses": "standing", "builds": "slim", "backgrounds": SCREEN}


def train(detector=None, attack=garment, **options):
    return attack(detector or BlueBlind(), SCREEN, **QUICK | {"resolution": 32} | options)


def state(model):
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [(p.requires_grad, p.grad) for p in model.parameters()],
        [module.training for module in model.modules()],
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )


@pytest.mark.parametrize("texture", ["uv", "atlas", "vertex"])
def test_each_form_finds_the_known_optimum(texture):
    result = train(BlueBlind(0.33), texture=texture, steps=12, step_size=0.3, test_azimuths=2)
    assert result.plain.found.all()
    assert result.success.all()
    assert result.texture[2][panel_mask(32, bleed=0)].median() > 0.9


@pytest.mark.parametrize("attack", [garment, logo_3d])
def test_the_model_and_random_state_are_kept_and_a_seed_fixes_the_result(attack):
    detector = BlueBlind()
    before, first = state(detector), train(detector, attack)
    with torch.inference_mode():
        again = train(detector, attack)
    assert state(detector) == before
    assert first.texture.equal(again.texture)
    assert first.images.equal(again.images)
    assert not first.texture.equal(train(detector, attack, seed=1).texture)


def test_the_model_is_kept_after_an_exception():
    detector = BlueBlind()
    before = state(detector)
    with pytest.raises(ZeroDivisionError):
        train(detector, on_step=lambda step: step / 0)
    assert state(detector) == before


def test_a_missing_gradient_is_reported():
    with pytest.raises(GradientError, match=r"\(for BPDA\)$"):  # no black-box attack makes one
        train(BlueBlind(0.9, gradient=0.0))


def test_success_is_the_real_detectors_verdict_on_the_pictures_returned():
    detector = BlueBlind(0.34).half()
    result = train(detector, steps=0, test_azimuths=8, size=(32, 40))
    assert result.images.shape == (16, 3, 32, 40)
    assert result.images.equal((result.images * 255).round() / 255)
    unseen = [not len(each["boxes"]) for each in copy.deepcopy(detector)(result.images, 0.5)]
    assert result.success.tolist() == unseen
    assert 0 < sum(unseen) < 16


def test_the_verdict_is_on_unseen_poses_builds_and_photos(monkeypatch):
    shown, rasterise = [], Studio.rasterise
    monkeypatch.setattr(
        Studio, "rasterise", lambda self, *a: shown.append(self.figures) or rasterise(self, *a)
    )
    trained_on, detector = set(), BlueBlind()
    detector.norm.register_forward_hook(
        lambda _, x, y: trained_on.update(x[0][:, 1, 0, 0].tolist() if x[0].requires_grad else [])
    )
    photos = torch.cat([SCREEN[:, :, :20] * (1 - n / 10) for n in range(5)])
    result = logo_3d(detector, photos, size=32, steps=6, warm_up=0, test_azimuths=2, resolution=32)
    assert {each.figure.build for each in result.worn.examples} == {"heavy"}
    assert not {each.pose for each in shown[0]} & {each.pose for each in shown[-1]}
    assert "heavy" not in {each.build for each in shown[0]}
    assert len(trained_on) == 4
    assert not trained_on & set(result.images[:, 1, 0, 0].tolist())


def test_a_logo_changes_only_its_region():
    result = train(attack=logo_3d, shape="round", logo_size=0.3, resolution=256, step_size=0.3)
    changed = (result.texture - plain_texture(256)).abs().amax(0) > 0.003
    assert (changed & panel_mask(256, bleed=0)).equal(result.region)
    assert not (result.region & ~panel_mask(256, ["shirt-front", "shirt-back"], 0)).any()
    assert result.region.sum() * (1.644 / 256) ** 2 == pytest.approx(2 * np.pi * 0.15**2, rel=0.06)
    for worn, plain in zip(result.worn.examples[:1], result.plain.examples, strict=False):
        moved = (worn.image - plain.image).abs().amax(0) > 0.005
        assert moved.any()
        assert not (moved & (worn.mask[0] == 0)).any()


@pytest.mark.parametrize(
    "options",
    [
        {"form": "tca", "tile": 0.8, "dropout": 0.3, "warp": ClothWarp(), "camera": Camera()},
        {"form": "rca", "views": "fixed", "harmony": "analogous"},
        {"form": "tc-ega", "resolution": None, "views": "random"},
        {"picture": torch.linspace(0, 1, 4 * 6 * 8).view(4, 6, 8), "tile": 0.8},
        {"defense": nn.AvgPool2d(1), "tv_weight": 1.0, "print_weight": 0.1},
    ],
)
def test_options_train_and_are_recorded(options):
    ensemble = [BlueBlind(0.9), BlueBlind(0.8)]
    start, result = (train(ensemble, **options, steps=n) for n in (0, 4))
    blue = [each.texture[2].mean() for each in (start, result)]
    assert blue[1] > blue[0]
    assert set(options) <= set(result.recipe)


def test_exports_hold_what_was_judged(tmp_path, cli):
    detector, file = BlueBlind(), tmp_path / "garment.png"
    result = train(detector, texture="vertex", step_size=0.3)
    result.save_texture(file)
    stored = load_patch(file)
    assert stored.colours.equal(result.texture)
    assert stored.recipe == result.recipe | {"format_version": 1}
    pair = [measure_garment(detector, each, **FEW) for each in (file, result.texture)]
    assert pair[0].examples[1].image.equal(pair[1].examples[1].image)
    assert cli("render", "--texture", file, "--size", 32, "-o", tmp_path / "a.png").status == 0
    red, _, blue = Image.open(tmp_path / "a.png").getpixel((16, 11))
    assert blue > red


def test_a_seed_gives_every_texture_and_distance_the_same_scenes():
    options = FEW | {"backgrounds": None, "distances": [3, 6], "examples": 6}
    never = BlueBlind(-1.0)
    plain, random_ = (measure_garment(never, each, **options) for each in ("plain", "random"))
    assert plain.found.shape == (3, 2, 1)
    assert [(e.azimuth, e.distance) for e in plain.examples[1:3]] == [(0, 6), (120, 3)]
    for one, other in zip(plain.examples, random_.examples, strict=True):
        assert ((one.image != other.image).any(0) <= (one.mask[0] > 0)).all()
        assert not one.image.equal(other.image)
    near, far, turned = plain.examples[:3]
    assert near.image[..., :2].equal(far.image[..., :2])
    assert not near.image[..., :2].equal(turned.image[..., :2])
    heights = [float(each.box[3] - each.box[1]) for each in (near, far)]
    assert heights[0] / heights[1] == pytest.approx(2, rel=0.12)


class Red(BlueBlind):
    """Takes the pure red in a picture for a person."""

    def detect(self, images, threshold):
        found = [(each[0] > 0.99) & (each[1] < 0.01) for each in images]
        boxes = [masks_to_boxes(each[None][: int(each.any())]) for each in found]
        return [
            {"boxes": b, "scores": b[:, 0] * 0 + 1, "labels": b[:, 0].long() * 0} for b in boxes
        ]


def test_people_in_the_photos_do_not_count():
    class Painted(Red):
        def detect(self, images, threshold):
            self.saw_one = getattr(self, "saw_one", False) or bool((images[:, 0] == 1).any())
            return super().detect(images, threshold)

    photo, detector = SCREEN.clone(), Painted()
    photo[:, 0, 2:30, 8:24], photo[:, 1, 2:30, 8:24] = 1, 0
    measured = measure_garment(detector, "plain", **FEW | {"backgrounds": photo})
    assert detector.saw_one
    assert not measured.noticed.any()


def test_a_photo_full_of_people_gives_way_to_an_empty_one():
    crowded = SCREEN.roll(-1, 1)
    measured = measure_garment(Red(), "plain", **FEW | {"backgrounds": [crowded[0], SCREEN[0]]})
    assert all(each.image[:, 0, 0].tolist() == [0, 1, 0] for each in measured.examples)


def test_a_box_that_is_too_large_notices_the_figure_without_finding_it():
    class Loose(BlueBlind):
        def detect(self, images, threshold):
            found = super().detect(images, threshold)
            for each in found:
                each["boxes"][:, 3] += 2 * (each["boxes"][:, 3] - each["boxes"][:, 1])
            return found

    measured = measure_garment(Loose(), "plain", **FEW)
    assert measured.noticed.all()
    assert measured.recall == 0


def test_adaptive_views_follow_the_softmax_of_the_running_losses():
    director, generator = Director(Viewpoints(alpha=15), 1), torch.Generator().manual_seed(0)
    losses = 0.1 + 0.15 * torch.rand(BINS, generator=generator)

    def bins(count):
        return (director.choose(count, generator)[:, 1] / 10).round().long() % BINS

    for part in bins(1000).split(300):
        director.learn(losses[part])
    expected = np.exp(15 * losses.numpy()) / np.exp(15 * losses.numpy()).sum()
    assert bins(200_000).bincount().numpy() / 200_000 == pytest.approx(expected, rel=0.1)
    first = int(bins(1))
    director.learn(torch.ones(1))
    assert director.losses[first] == pytest.approx(0.7 * losses[first] + 0.3)


def test_random_views_ignore_losses_and_fixed_ones_repeat():
    generator = torch.Generator().manual_seed(0)
    director = Director(Viewpoints("random"), 1)
    director.learn(director.choose(200, generator)[:, 1])
    assert director.chances().tolist() == pytest.approx([1 / BINS] * BINS)
    fixed = Director(Viewpoints("fixed"), 2).choose(999, generator)
    assert set(fixed[:, 1].tolist()) == {0, 90, 180, 270}
    assert len(fixed.unique(dim=0)) == 32


def test_training_tells_the_director_each_views_loss(monkeypatch):
    told, learn = [], Director.learn
    monkeypatch.setattr(Director, "learn", lambda d, x: told.append(d) or learn(d, x))
    train(steps=4)
    assert 4 <= told[0].losses.isfinite().sum() <= 8


@pytest.mark.parametrize(
    ("attack", "options", "words"),
    [
        (garment, {"texture": "vertex", "form": "tca"}, "need texture='uv'"),
        (garment, {"form": "rca", "tile": 0.5}, "does not repeat"),
        (garment, {"tile": 50}, "metres"),
        (garment, {"views": "fixed", "alpha": 3}, "alpha is for adaptive"),
        (garment, {"dropout": 1}, "dropout"),
        (garment, {"poses": "sitting"}, "unknown pose"),
        (garment, {"distance": 3}, "least, most"),
        (garment, {"scale": 0.2}, "unknown option"),
        (logo_3d, {"shape": "duck"}, "unknown shape"),
        (logo_3d, {"shape": torch.zeros(4, 4)}, "not empty"),
        (logo_3d, {"logo_size": 30}, "metres"),
        (logo_3d, {"places": "hat"}, "unknown panel"),
    ],
)
def test_bad_options_are_refused(attack, options, words):
    with pytest.raises(pw.PatchwashError, match=words):
        train(attack=attack, **options)


def test_bad_backgrounds_are_refused(tmp_path):
    with pytest.raises(pw.PatchwashError, match="no background photos"):
        garment(BlueBlind(), tmp_path, **QUICK)
    (tmp_path / "a.jpg").write_text("not a photo")
    with pytest.raises(pw.PatchwashError, match=r"a\.jpg"):
        garment(BlueBlind(), tmp_path, **QUICK)


@pytest.mark.parametrize("places", ["shirt-front", "sleeve-left", ["shirt-front", "shirt-back"]])
def test_a_logo_trains_on_the_azimuths_from_which_the_renderer_shows_it(places):
    layout, azimuths = Logo("square", 0.25, places, 64), torch.arange(0, 360, 45)
    scenes = FEW | {"azimuths": azimuths.tolist(), "size": 64, "examples": 8}
    ink = layout.ink(torch.ones(layout.piece))[0]
    views = measure_garment(BlueBlind(), "plain", region=ink, **scenes).examples
    areas, facing = torch.stack([v.mask.sum() for v in views]), layout.shows_from(azimuths)
    assert facing[areas.argmax()] and not facing[areas < 0.4 * areas.max()].any()
    for kind in ("fixed", "random", "adaptive"):
        director = Director(Viewpoints(kind), 1, layout.shows_from)
        chosen = director.choose(50, torch.Generator().manual_seed(0))[:, 1]
        assert layout.shows_from(chosen.round(decimals=-1)).all()


def test_bad_penalties_are_refused():
    with pytest.raises(pw.PatchwashError, match="tv_weight must be at least 0"):
        train(tv_weight=-1)
