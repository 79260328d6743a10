"""Universal patch training on ResNet-18, beside ART. Run it on a quiet machine."""

import time

import numpy as np
import torch
from common import classifier, header, logits, pasted, percent, photos, row, run_sections, top
from peers import art_patch

import patchwash as pw
from patchwash.attacks.trained_patch import universal_pose
from patchwash.data.patch_file import StoredPatch

SIDE, BATCH = 50, 16
TOASTER, BANANA = 859, 954


def _success(patch, pose, target=TOASTER):
    """Targeted success on photos-eval, which no patch here was trained on."""
    stored = StoredPatch("patch", patch, torch.ones(SIDE, SIDE), {"target": target})
    attacked, _, targets = pasted(photos()[0], [stored], pose=pose)
    return percent(top(logits(attacked), targets), interval=True)


def _ours(images, labels, target=TOASTER, **options):
    started = time.perf_counter()
    result = pw.attacks.universal_patch(
        classifier(), images, labels, target=target, patch_size=SIDE, batch_size=BATCH, **options
    )
    return result.patch, time.perf_counter() - started


def _art(images, steps):
    train = art_patch(classifier(), images, TOASTER, SIDE, steps, BATCH)
    np.random.seed(0)
    torch.manual_seed(0)
    started = time.perf_counter()
    patch = train()
    return torch.from_numpy(patch).clamp(0, 1), time.perf_counter() - started


def beside_art():
    """Equal steps, set-up and our final check included (targets: 5x with bfloat16, 2.5x without)"""
    steps, (images, labels) = 80, photos(64, "photos-train")
    pose = pw.attacks.Pose(rotation=20, bilinear=True)  # anywhere in the image, as ART places it
    runs = {"ART": _art(images, steps)}
    for name, bfloat16 in (("patchwash, bfloat16", True), ("patchwash, float32", False)):
        runs[name] = _ours(images, labels, steps=steps, pose=pose, bfloat16=bfloat16)
    header("Trainer", "ms per image-step", "Speed-up", "Targeted success")
    for name, (patch, seconds) in runs.items():
        per_step, speed_up = 1000 * seconds / (steps * BATCH), runs["ART"][1] / seconds
        row(name, f"{per_step:.1f}", f"{speed_up:.1f}x", _success(patch, pose))


def five_minutes():
    """One 50 px patch (target: 95% on held-out photos within five minutes)"""
    header("Target", "Seconds", "Targeted success")
    for name, target in (("toaster", TOASTER), ("banana", BANANA)):
        patch, seconds = _ours(*photos(None, "photos-train"), target, steps=1150)
        row(name, f"{seconds:.0f}", _success(patch, universal_pose(1), target))


if __name__ == "__main__":
    run_sections(beside_art, five_minutes)
