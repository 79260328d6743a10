"""Patches against person detectors: trained on people-train, measured on people-eval.

DETECTOR names a file from `patchwash train detector`. Trained patches are kept in the folder OUT.
"""

import copy
import os
import time
from functools import cache
from pathlib import Path

import torch
from common import DETECTOR, data, header, patches, percent, row, run_sections

import patchwash as pw
from patchwash.allocator import keep_freed_memory
from patchwash.attacks.crops import Crops
from patchwash.attacks.detector_patches import LOW_SCORE, METHODS, Plan, try_on
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.data.boxed import load_boxed
from patchwash.data.patch_file import load_patch, save_patch
from patchwash.models.detectors.detection_metrics import score_detections
from patchwash.threats.on_boxes import OnBoxes
from patchwash.threats.printed import Printed

DETR, SMALL = "facebook/detr-resnet-50", DETECTOR
OUT, SIZE = Path(os.environ.get("OUT", "detector-patches")), 256
EQUAL_BUDGET = {"steps": 300, "batch_size": 4, "warm_up": 50, "scale": 0.45}
PUBLISHED_AP = {"tca": 0.66, "ega": 0.47, "tc-ega": 0.36}  # on YOLOv2


@cache
def detector(name, size=SIZE):
    return pw.load_detector(name, size).to(memory_format=torch.channels_last)


@cache
def crops(folder):
    photos = load_boxed(data(folder))
    return Crops(photos.images, [each.of(0) for each in photos.objects(["person"])], SIZE)


def train(name, method, **options):
    """The plan, its pattern and the CPU seconds that it took."""
    plan, victim = Plan.of(method, **options), DetectorVictim(detector(name), "person")
    started = time.process_time()
    with victim.session(0, torch.device("cpu")) as generator:
        trained = plan.train(victim, crops("people-train"), generator)
    printed = Printed.of(trained.pattern, trained.parameters)
    recipe = plan.describe() | printed.describe()
    OUT.mkdir(exist_ok=True)
    save_patch(OUT / f"{Path(name).stem}-{method}.png", printed.colours, printed.alpha, recipe)
    return plan, printed, f"{time.process_time() - started:.0f}"


def found(name, threat, defense=None, people=None):
    """For each person: still found at IoU 0.5, and at 0.1."""
    victim = DetectorVictim(detector(name), "person", defense)
    with victim.session(0, torch.device("cpu")):
        parts = list(try_on(victim, people or crops("people-eval"), threat, 0))
    return [torch.cat([part.found(iou) for part in parts]) for iou in (0.5, 0.1)]


def detr():
    """Recall of DETR in crops of 256 px (target: half the clean value)"""
    header("Patch", "Recall at IoU 0.5", "At IoU 0.1", "CPU seconds")
    plan, printed, seconds = train(DETR, "detector-patch")
    threats = {"None": None, "Noise": plan.wear(printed.control("random"))}
    for name, threat in (threats | {"Ours": plan.wear(printed)}).items():
        row(
            name, *(percent(hits, True) for hits in found(DETR, threat)), seconds * (name == "Ours")
        )


def methods():
    """Every method on the small detector, at equal steps and one size, as trained / noise"""
    header("Method", "Recall at IoU 0.5", "At IoU 0.1", "CPU seconds", "Published AP")
    row("No patch", *map(percent, found(SMALL, None)), "", "")
    for method in os.environ.get("METHODS", " ".join(METHODS)).split():
        plan, printed, seconds = train(SMALL, method, **EQUAL_BUDGET)
        both = (found(SMALL, plan.wear(each)) for each in (printed, printed.control("random")))
        cells = (" / ".join(map(percent, pair)) for pair in zip(*both, strict=True))
        row(method, *cells, seconds, PUBLISHED_AP.get(method, ""))


def _in_turn(name, stored, defense):
    """Each person wears three of the patches, or all if there are fewer."""
    hits, stride = [], max(1, len(stored) // 3)
    for number, patch in enumerate(stored):
        people = copy.copy(crops("people-eval"))
        people.objects = people.objects[number % stride :: stride]
        worn = OnBoxes(Printed.stored(patch), scale=patch.recipe.get("scale", OnBoxes.scale))
        hits.append(found(name, worn, defense, people)[0])
    return torch.cat(hits)


def cleaner():
    """Recall at IoU 0.5 that `Cleaner()` wins back (target: 90%), after `detr` and `methods`"""
    header("Detector", "Patches", "Clean", "Attacked", "Cleaned", "Won back")
    for name in (DETR, SMALL):
        ours = [load_patch(path) for path in sorted(OUT.glob(f"{Path(name).stem}-*.png"))]
        clean = found(name, None)[0]
        for source, stored in (("Published", patches("person")), ("Ours", ours)):
            bare, cleaned = (_in_turn(name, stored, each) for each in (None, pw.Cleaner()))
            before, attacked, after = (each.float().mean() for each in (clean, bare, cleaned))
            won = (after - attacked) / (before - attacked)
            row(Path(name).stem, source, *map(percent, (clean, bare, cleaned)), f"{won:.0%}")


@torch.no_grad()
def clean_ap():
    """DETR at 480 px on clean COCO val, all classes (target: at most 0.5 lost)"""
    model, wash, photos = (
        detector(DETR, 480),
        pw.Cleaner(),
        load_boxed(data("coco-yolo/images/val")),
    )
    bare, cleaned = [], []
    for image in photos.images:
        washed = wash(image)
        bare += model([image], LOW_SCORE)
        cleaned += bare[-1:] if torch.equal(washed, image) else model([washed], LOW_SCORE)
    header("Defence", "COCO AP", "AP at IoU 0.5")
    for name, detections in (("None", bare), ("Cleaner()", cleaned)):
        scores = score_detections(detections, photos.objects(model.class_names))
        row(name, f"{100 * scores.ap:.2f}", f"{100 * scores.ap50:.2f}")


if __name__ == "__main__":
    keep_freed_memory()
    run_sections(detr, methods, cleaner, clean_ap)
