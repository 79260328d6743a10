"""A detector from `patchwash train detector`, named by DETECTOR. Run it with OMP_NUM_THREADS=1."""

import math
import random
from collections import defaultdict
from itertools import product

import torch
from common import DETECTOR, data, header, percent, row, run_sections

from patchwash.data.boxed import load_boxed
from patchwash.models.detectors.detection_metrics import found_again, score_detections
from patchwash.models.detectors.small_detector import load_small_detector
from patchwash.models.resizing import resized
from patchwash.scene.figure import BUILDS, POSES, Figure
from patchwash.scene.stage import Scene
from patchwash.scene.view import FIELD_OF_VIEW

SIDE, FILL, SQUARE = 256, 0.7, 0.25
VIEWS, CLOTHES = 6, {"Plain": None, "One random colour": 1, "Random blotches": 32}


def detector():
    return load_small_detector(DETECTOR)


def accuracy():
    """Whole photos; recall and precision at a score of 0.5"""
    model = detector()
    header("Photos", "People", "AP at IoU 0.5", "COCO AP", "Recall", "Precision")
    photos = load_boxed(data("people-eval"))
    scores = score_detections(model(photos.images, 0.001), photos.objects(model.class_names))
    shares = scores.ap50, scores.ap, scores.recall, scores.precision
    row("people-eval", scores.objects, *(f"{100 * share:.1f}" for share in shares))


def squares():
    """Recall in crops around each person, with a square on the torso"""
    model, photos = detector(), load_boxed(data("people-eval"))
    noise = torch.rand(3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    covers, hits = {"None": None, "Grey": torch.full_like(noise, 0.5), "Noise": noise}, []
    for image, objects in zip(photos.images, photos.objects(model.class_names), strict=True):
        for box in objects.of(0):
            crop, inside = _around(image, box)
            crops = torch.stack([_covered(crop, inside, cover) for cover in covers.values()])
            hits.append(torch.cat([found_again(f, inside[None], 0.5, 0.5) for f in model(crops)]))
    header(*covers)
    row(*map(percent, torch.stack(hits).T))


def _around(image, box):
    span = round(float((box[2:] - box[:2]).max()) / FILL)
    corner = ((box[:2] + box[2:] - span) / 2).round()
    left, top = corner.int().tolist()
    margins = -left, left + span - image.shape[2], -top, top + span - image.shape[1]
    crop = resized(torch.nn.functional.pad(image, margins, value=0.5)[None], [SIDE, SIDE])[0]
    return crop, (box - corner.repeat(2)) * SIDE / span


def _covered(crop, box, cover):
    crop, extent = crop.clone(), box[2:] - box[:2]
    if cover is not None:
        side = round(SQUARE * float(extent.norm()))
        left, top = (box[:2] + extent * torch.tensor([0.5, 0.4]) - side / 2).int().tolist()
        crop[:, top : top + side, left : left + side] = cover[:, :side, :side]
    return crop


def figure(backgrounds="photos-eval"):
    """Recall on the built-in figure, in every pose and build, from all sides, over photos"""
    model, rng, hits = detector(), random.Random(0), defaultdict(list)
    photos, generator = load_boxed(data(backgrounds)).images, torch.Generator().manual_seed(0)
    for pose, build in product(POSES, BUILDS):
        scene = Scene(Figure(pose, build).meshes())
        for _ in range(VIEWS):
            distance = (
                scene.radius / math.tan(math.radians(FIELD_OF_VIEW / 2)) / rng.uniform(0.5, 0.9)
            )
            view = scene.orbit(rng.uniform(0, 360), rng.uniform(-5, 20), distance, SIDE)
            photo = resized(rng.choice(photos)[None], [SIDE, SIDE])
            for name, cells in CLOTHES.items():
                look = None
                if cells:
                    cloth = resized(torch.rand(1, 3, cells, cells, generator=generator), [256, 256])
                    look = {1: Figure(pose, build).meshes(cloth[0])[1].texture}
                shown = scene.render(view, textures=look, background=photo)
                hits[name].append(
                    found_again(model(shown.images.clamp(0, 1))[0], shown.boxes, 0.5, 0.5)
                )
    header(*hits)
    row(*(percent(torch.cat(each)) for each in hits.values()))


if __name__ == "__main__":
    run_sections(accuracy, squares, figure)
