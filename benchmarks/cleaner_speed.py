"""The cleaners' cost, in forward passes of ResNet-18 at 224 px. Run it on a quiet machine."""

from functools import partial

import numpy as np
import torch
from common import (
    classifier,
    data,
    header,
    median_seconds,
    pasted,
    patches,
    photos,
    row,
    run_sections,
)
from PIL import Image

import patchwash as pw
from patchwash.clean.choices import FILLERS

torch.set_grad_enabled(False)


def _in_passes(work, batch=1, rounds=60, in_turn=True):
    """In turn, the model pushes the work's code and data out of the cache, as it does in use."""
    model, images = classifier(), photos(32)[0][:batch]
    both = [work, lambda: model(images)]
    groups = [both] if in_turn else [[each] for each in both]
    taken, one_pass = (seconds for group in groups for seconds in median_seconds(group, rounds))
    return f"{1000 * taken:.2f}", f"{1000 * one_pass:.1f}", f"{taken / one_pass:.3f}"


def tvr_mask():
    """TVR's mask at 224 px (target: 0.02 passes)"""
    cleaner = pw.Cleaner("tvr")
    header("Batch", "Timed", "Mask, ms", "ResNet-18, ms", "Passes")
    for batch, rounds in ((1, 100), (32, 8)):
        images = photos(32)[0][:batch]
        work = partial(cleaner.locate, images)
        row(batch, "each in its own loop", *_in_passes(work, batch, rounds, in_turn=False))
        row(batch, "in turn", *_in_passes(work, batch, rounds))


def fillers():
    """Filling four patches at 224 px"""
    images, masks, _ = pasted(photos(32)[0][:1], patches("imagenet-patch"), 4)
    header("Filler", "ms", "ResNet-18, ms", "Passes")
    for name in FILLERS:
        cleaner = pw.Cleaner("tvr", filler=name)
        row(name, *_in_passes(lambda cleaner=cleaner: cleaner.fill(images, masks)))


def default():
    """The default cleaner at batch 1 (targets: 0.2, 0.5 and 1.5 passes)"""
    cleaner, clean = pw.Cleaner(), photos(32)[0][:1]
    photo = Image.open(min(data("coco-yolo", "images", "val").iterdir())).convert("RGB")
    frame = np.array(photo.resize((1280, 720)))
    cases = {
        "224 px, clean": clean,
        "224 px, patched": pasted(clean, patches("imagenet-patch"))[0],
        "720p, clean": torch.from_numpy(frame).permute(2, 0, 1)[None].contiguous() / 255,
    }
    header("Input", "Masked", "ms", "ResNet-18, ms", "Passes")
    for name, images in cases.items():
        masked = f"{cleaner.locate(images).mean():.1%}"
        row(name, masked, *_in_passes(lambda images=images: cleaner(images)))
    row("720p, clean, `stream`", "", *_in_passes(lambda: next(cleaner.stream([frame]))))


if __name__ == "__main__":
    run_sections(tvr_mask, fillers, default)
