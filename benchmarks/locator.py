"""What the learned locator finds, what it leaves alone, and how it can be turned."""

import av
import numpy as np
import torch
from common import (
    batched,
    data,
    header,
    pasted,
    patches,
    percent,
    photos,
    row,
    run_sections,
)
from scipy import ndimage
from torch.nn import functional

import patchwash as pw
from patchwash.attacks import Pose
from patchwash.attacks.spread import spread_patch
from patchwash.data.patch_file import StoredPatch
from patchwash.data.pictures import find_pictures, read_rgb


def _untouched(cleaner, images):
    return ~batched(cleaner.locate, images).flatten(1).bool().any(1)


def _found(cleaner, images, masks):
    return f"{100 * (batched(cleaner.locate, images) * masks).sum() / masks.sum():.1f}"


def _resized(stored, side):
    def resize(colours):
        return functional.interpolate(colours[None], side, mode="bilinear", antialias=True)[0]

    return [StoredPatch(p.name, resize(p.colours), torch.ones(side, side), {}) for p in stored]


def clean_inputs():
    """Clean inputs returned bit-identical, % (target: 98)"""
    cleaner = pw.Cleaner()
    header("Input", "Count", "Untouched")
    row("photos-eval at 224 px", 500, percent(_untouched(cleaner, photos()[0]), True))
    for folder in ("photos-eval", "coco-yolo/images/val", "people-eval"):
        found = [cleaner.clean_pixels(read_rgb(path)) for path in find_pictures(data(folder))]
        hits = torch.tensor([not each.regions for each in found])
        row(f"{folder}, as stored", len(hits), percent(hits, True))
    with av.open(str(data("video", "people.mp4"))) as video:
        frames = (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))
        hits = torch.tensor([not frame.regions for frame in cleaner.stream(frames)])
    row("people.mp4, streamed", len(hits), percent(hits))


def coverage():
    """Pixels of the patch found, %"""
    cleaner, images, benchmark = pw.Cleaner(), photos(200)[0], patches("imagenet-patch")
    header("Patch", "Found")
    for side in (20, 32, 112):
        scene = pasted(images, _resized(benchmark, side), pose=Pose(45, 0.2))[:2]
        row(f"ImageNet-Patch at {side} px", _found(cleaner, *scene))
    for kind in ("naturalistic", "person"):
        for side in (50, 100):
            scene = pasted(images, _resized(patches(kind), side), pose=Pose(20, 0.2))[:2]
            row(f"{kind} at {side} px", _found(cleaner, *scene))
    attacked, masks, _ = pasted(images[:40], benchmark)
    for side in (64, 1344):
        large = functional.interpolate(attacked, side, mode="bilinear", antialias=True)
        truth = functional.interpolate(masks.float(), side, mode="area") > 0.5
        row(f"the one-patch scene at {side} px", _found(cleaner, large, truth))


def sensitivity():
    """Misses against false alarms at 224 px, %"""
    clean = photos()[0]
    scenes = [
        pasted(clean[:200], patches("imagenet-patch"))[:2],
        pasted(clean[:200], patches("faint"), pose=Pose(shift=0.2))[:2],
        pasted(clean[:200], _resized(patches("naturalistic"), 50), pose=Pose(20, 0.2))[:2],
    ]
    header("Sensitivity", "Clean untouched", "ImageNet-Patch found", "Faint", "Naturalistic")
    for setting in (0, 0.25, 0.5, 0.75, 1):
        cleaner = pw.Cleaner(sensitivity=setting)
        row(setting, percent(_untouched(cleaner, clean)), *(_found(cleaner, *s) for s in scenes))


def spread():
    """How far masks reach beyond the patch at 224 px, and the honest share of the image lost"""
    cleaner, images, benchmark = pw.Cleaner(), photos(100)[0], patches("imagenet-patch")
    ring = torch.ones(120, 120)
    ring[8:-8, 8:-8] = 0
    frames = [
        StoredPatch(p.name, p.colours.repeat(1, 3, 3)[:, :120, :120], ring, {}) for p in benchmark
    ]
    cases = {
        "one ImageNet-Patch patch": pasted(images, benchmark)[:2],
        "a frame 8 px thick, 120 px wide": pasted(images, frames, pose=Pose(shift=0.1))[:2],
    }
    for side in (20, 50):
        result = spread_patch(cleaner.score, images[:24], patch_size=side, steps=150)
        cases[f"{side} px, trained on each image to spread"] = result.images, result.mask > 0
    header("Patch", "Median reach, px", "Worst", "Median lost, %", "Worst")
    for name, (attacked, truth) in cases.items():
        beyond = (batched(cleaner.locate, attacked).bool() & ~truth)[:, 0].numpy()
        reach = [
            ndimage.distance_transform_edt(~patch)[extra].max(initial=0)
            for patch, extra in zip(truth[:, 0].numpy(), beyond, strict=True)
        ]
        lost = 100 * beyond.mean((1, 2))
        row(name, *(f"{f(each):.1f}" for each in (reach, lost) for f in (np.median, np.max)))


if __name__ == "__main__":
    run_sections(clean_inputs, coverage, sensitivity, spread)
