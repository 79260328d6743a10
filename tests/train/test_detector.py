import json
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from patchwash.data.boxed import load_boxed
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError
from patchwash.models.detectors.detection_metrics import score_detections
from patchwash.models.detectors.small_detector import load_small_detector
from patchwash.models.load import DETECTOR_KIND
from patchwash.train import detector_scenes, figure_cutouts
from patchwash.train.boxed_photos import OTHER, UNSURE, BoxedPhotos, Scene
from patchwash.train.detector import train_detector

SHAPES = ["post", "ball", "bar"]
EXTENTS = [(14, 40), (30, 30), (40, 12)]
TINY = {"backbone": None, "size": 64, "seed": 0}


def draw_shapes(folder, count, seed):
    """Two bright shapes on dark noise in each picture, labelled in COCO's format."""
    rng, images, annotations = np.random.default_rng(seed), [], []
    for index in range(count):
        picture = Image.fromarray(rng.integers(0, 60, (64, 112, 3), np.uint8))
        for half in (0, 56):
            label = int(rng.integers(3))
            width, height = (int(side * rng.uniform(1, 1.3)) for side in EXTENTS[label])
            x, y = half + int(rng.integers(56 - width)), int(rng.integers(64 - height))
            pen = getattr(ImageDraw.Draw(picture), "ellipse" if label == 1 else "rectangle")
            pen((x, y, x + width - 1, y + height - 1), "white")
            box = {"bbox": [x, y, width, height], "category_id": label + 1}
            annotations.append(box | {"id": len(annotations) + 1, "image_id": index})
        picture.save(folder / f"{index:02}.png")
        images.append({"id": index, "file_name": f"{index:02}.png", "width": 112, "height": 64})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(SHAPES)]
    labels = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(labels))
    return folder


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return draw_shapes(tmp_path_factory.mktemp("shapes"), 24, 0)


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return load_boxed(draw_shapes(tmp_path_factory.mktemp("unseen"), 16, 1))


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "shapes.safetensors"
    train_detector([shapes], path, classes=["ball", "post"], steps=160, **TINY)
    return path


@pytest.mark.parametrize("zoom", [1, 3])
def test_it_finds_and_names_unseen_shapes_at_any_size(trained, unseen, zoom):
    detector = load_small_detector(trained)
    images = torch.stack(list(unseen.images))
    found = detector(torch.nn.functional.interpolate(images, scale_factor=zoom), 0.01)
    found = [each | {"boxes": each["boxes"] / zoom} for each in found]
    assert detector.class_names == ["ball", "post"]
    assert score_detections(found, unseen.objects(detector.class_names)).ap50 > 0.8


def test_the_quick_copy_gives_the_same_scores_and_gradient(trained, unseen):
    detector, images = load_small_detector(trained), unseen.images[0][None].requires_grad_()
    quick = detector.quick_copy(images, bfloat16=False).candidates
    assert quick != detector.candidates
    exact, fast = detector.candidates(images), quick(images)
    torch.testing.assert_close(vars(fast), vars(exact), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        exact.scores, exact.objectness[..., None] * exact.class_logits.sigmoid()
    )
    first, second = (torch.autograd.grad(each.scores.max(), images)[0] for each in (exact, fast))
    assert (first - second).norm() < 0.01 * first.norm()


def test_size_sets_what_the_network_sees(trained):
    grey = torch.rand(1, 1, 50, 100)
    cells = [load_small_detector(trained, s).candidates(grey).boxes.shape[1] for s in (None, 128)]
    assert cells == [4 * 8, 8 * 16]


def test_a_file_cannot_name_a_download(trained, tmp_path):
    tensors, info = load_tensors(trained, DETECTOR_KIND)
    path = tmp_path / "other.safetensors"
    save_tensors(path, DETECTOR_KIND, tensors, info | {"architecture": f"local-dir:{tmp_path}"})
    with pytest.raises(PatchwashError, match="which this timm lacks"):
        load_small_detector(path)


def test_a_stopped_run_resumes_to_the_same_weights(shapes, tmp_path):
    def stop(step):
        if step == 2:
            raise KeyboardInterrupt

    whole, resumed, done = tmp_path / "whole.safetensors", tmp_path / "resumed.safetensors", []
    settings, state = TINY | {"classes": (), "steps": 3}, torch.get_rng_state()
    train_detector([shapes], whole, **settings)
    with pytest.raises(KeyboardInterrupt):
        train_detector([shapes], resumed, on_step=stop, **settings)
    train_detector([shapes], resumed, on_step=done.append, **settings)
    assert done == [2, 3]
    assert sorted(tmp_path.iterdir()) == [resumed, whole]
    assert resumed.read_bytes() == whole.read_bytes()
    assert torch.equal(torch.get_rng_state(), state)


def test_unwanted_classes_are_kept_as_other_objects_in_shrunken_photos(shapes):
    photos, truth = BoxedPhotos([shapes], ["bar"], 32), load_boxed(shapes).objects(SHAPES)
    for index, objects in enumerate(truth):
        photo, bars = photos[index], objects.labels == 2
        np.testing.assert_allclose(2 * photo.boxes[photo.labels == 0], objects.boxes[bars])
        np.testing.assert_allclose(2 * photo.boxes[photo.labels == OTHER], objects.boxes[~bars])


def test_boxes_follow_their_objects_through_a_view(monkeypatch):
    monkeypatch.setattr(detector_scenes, "_colour", lambda rng: (0, 0, 0))
    picture, rng = Image.new("RGB", (300, 200)), random.Random(0)
    ImageDraw.Draw(picture).ellipse((100, 40, 159, 139), "white")
    photo = Scene(picture, np.array([[100.0, 40, 160, 140]]), np.array([0]))
    for _ in range(20):
        centre = np.array([rng.uniform(110, 150), rng.uniform(70, 110)])
        view = detector_scenes._view(
            photo, centre, rng.uniform(0.5, 1.4), np.array([200, 256]), rng
        )
        np.testing.assert_allclose(view.boxes[0], view.picture.getbbox(), atol=2)
    edge = detector_scenes._view(photo, np.array([130, 170]), 1, np.array([100, 100]), rng)
    assert edge.labels.tolist() == [UNSURE]


def test_the_command_trains_on_all_named_classes_and_keeps_its_output(cli, shapes, tmp_path):
    path = tmp_path / "out.safetensors"
    command = ("train", "detector", "--data", shapes, "-o", path, "--backbone", "none")
    command += ("--steps", 1, "--size", 64)
    assert cli(*command)[:2] == (0, f"{path}\n")
    assert load_small_detector(path).class_names == SHAPES
    assert "--overwrite" in cli(*command).err
    missing = cli(
        *command,
        "--overwrite",
        "--class",
        "ball",
        "--class",
        "cat",
        "--class",
        "bar",
        "--class",
        "post",
    )
    assert missing.status and "no box of the class 'cat'" in missing.err


def test_a_pasted_figure_fills_its_box(monkeypatch):
    monkeypatch.setattr(figure_cutouts, "POSES", ["arms-out"])
    monkeypatch.setattr(figure_cutouts, "BUILDS", ["slim"])
    rng = random.Random(0)
    for cutout in figure_cutouts.figure_cutouts(64, rng):
        empty = Scene(Image.new("RGB", (40, 128), "white"), np.zeros((0, 4)), np.zeros(0, int))
        scene = detector_scenes._pasted(empty, cutout, 3, rng)
        assert scene.labels.tolist() == [3]
        np.testing.assert_allclose(scene.boxes[0], ImageOps.invert(scene.picture).getbbox(), atol=2)
