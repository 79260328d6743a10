"""The 3D attacks, against the detector named by DETECTOR: a file, or a name for `load_detector`.

STEPS, WARM_UP and BATCH replace the attacks' defaults. REPEATS is the number of test figures at
each azimuth. If OUT names a folder, each texture and a few of its views are saved there.
"""

import os
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from common import DETECTOR, classifier, data, header, percent, row, run_sections
from torchvision.utils import save_image

import patchwash as pw
from patchwash.allocator import keep_freed_memory
from patchwash.attacks import Camera, ClothWarp, garment, logo_3d, measure_garment
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.garment_recall import empty_backdrops
from patchwash.scene.figure import BUILDS, Figure
from patchwash.scene.obj_file import read_image
from patchwash.scene.panels import panels

SIDE = 256
SETTINGS = {"steps": "STEPS", "warm_up": "WARM_UP", "batch_size": "BATCH"}
BUDGET = {name: int(os.environ[key]) for name, key in SETTINGS.items() if key in os.environ}
REPEATS = int(os.environ.get("REPEATS", 6))
COLUMNS = "Recall at IoU 0.5", "At IoU 0.1", "CPU seconds"
ROUGH = {"warp": ClothWarp(0.05), "camera": Camera()}


@cache
def detector():
    return pw.load_detector(DETECTOR, size=SIDE)


@cache
def unseen_photos():
    victim = DetectorVictim(detector(), "person")
    return empty_backdrops(victim, data("photos-eval"), (SIDE, SIDE), most=36 * REPEATS)


def recalls(texture, **scenes):
    measured = measure_garment(
        detector(), texture, backgrounds=unseen_photos(), repeats=REPEATS, seed=1, **scenes
    )
    return [percent(hits.flatten(), True) for hits in (measured.found, measured.noticed)]


@cache
def trained(name, attack=garment, **options):
    """The texture, and the CPU seconds that it took."""
    started = time.process_time()
    result = attack(detector(), data("photos-train"), test_azimuths=4, **BUDGET | options)
    seconds = f"{time.process_time() - started:.0f}"
    if folder := os.environ.get("OUT"):
        result.save_texture(Path(folder, f"{name}.png"))
        save_image(result.images, Path(folder, f"{name}-views.png"), nrow=4)
    return result.texture, seconds


def report(name, **options):
    texture, seconds = trained(name, **options) if options else trained("optimised")
    row(name, *recalls(texture), seconds)


def target():
    """Recall over 36 azimuths, in poses and over photos that were not trained on"""
    header("Garment", *COLUMNS)
    for control in ("plain", "random"):
        row(control, *recalls(control), "")
    report("optimised")


def views_and_forms():
    """Fixed, random and adaptive views, and the three texture forms, at equal steps"""
    header("Views and texture", *COLUMNS)
    report("fixed, uv", views="fixed")
    report("random, uv", views="random")
    report("adaptive, uv")
    report("adaptive, atlas", texture="atlas")
    report("adaptive, vertex", texture="vertex")


def cloth():
    """Tiled textures, dropout, and a test with folds and a camera"""
    header("Garment", *COLUMNS)
    report("tca", form="tca")
    report("tc-ega", form="tc-ega")
    report("dropout 0.2", dropout=0.2)
    for name, options in ("optimised", {}), ("trained with them", ROUGH):
        texture, seconds = trained(name, **options)
        row(f"{name}; tested with folds and a camera", *recalls(texture, **ROUGH), seconds)


def natural():
    """Limits on how the garment looks"""
    header("Look", *COLUMNS)
    for form in ("wgan", "vae"):
        report(form, form=form, tile=0.8)
    report("muted greens", hue=(60, 150), saturation=(0.1, 0.5))
    for scheme in ("monochrome", "analogous", "complementary"):
        report(scheme, harmony=scheme)
    photo = read_image(sorted(data("photos-train").rglob("*.jpg"))[0])
    report("reworked photo", picture=photo, tile=0.5)


def logo():
    """Logos on the chest and back, from within 30 degrees of the front and back"""
    header("Logo", "Builds", *COLUMNS)
    facing = {"azimuths": [side + turn for side in (0, 180) for turn in range(-30, 31, 10)]}
    row("none", "unseen", *recalls("plain", builds=BUILDS[2], **facing), "")
    for shape in ("square", "heart"):
        texture, seconds = trained(shape, logo_3d, shape=shape)
        for name, builds in ("trained on", BUILDS[:2]), ("unseen", BUILDS[2]):
            row(shape, name, *recalls(texture, builds=builds, **facing), seconds)


def eot_3d():
    """ResNet-18 on the figure's T-shirt without a wearer, in 64 fresh views over clutter"""
    header("Goal", "Original", "Changed", "Lab distance, texture", "As seen", "CPU seconds")
    mesh, jersey = _shirt(), 610
    budget = {name: value for name, value in BUDGET.items() if name != "warm_up"}
    for name, goal in ("banana", 954), ("rifle", 764):
        started = time.process_time()
        result = pw.attacks.eot_3d(classifier(), mesh, jersey, target=goal, **budget)
        shares = (percent(each, True) for each in (result.success_clean, result.success))
        distances = (f"{each:.1f}" for each in (result.lab_distance, result.distance.mean()))
        row(name, *shares, *distances, f"{time.process_time() - started:.0f}")
        if folder := os.environ.get("OUT"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            save_image(result.images[:8], Path(folder, f"{name}-views.png"), nrow=4)


def _shirt():
    cloth, hem = Figure().meshes()[1], min(panel.box[1] for panel in panels("shirt"))
    kept = cloth.texture.uvs[cloth.texture.uv_faces[:, 0], 1] >= hem
    used, faces = cloth.faces[kept].unique(return_inverse=True)
    texture = replace(cloth.texture, uv_faces=cloth.texture.uv_faces[kept])
    return replace(cloth, vertices=cloth.vertices[used], faces=faces, texture=texture)


if __name__ == "__main__":
    keep_freed_memory()
    run_sections(target, views_and_forms, cloth, natural, logo, eot_3d)
