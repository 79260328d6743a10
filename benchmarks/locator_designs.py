"""Designs of the locator against one universal patch that was trained with full knowledge of them.

HARDENED names weights from `patchwash train locator --rounds`. STEPS replaces the attack's 300.
"""

import os
import random
from functools import cache

import torch
from common import (
    batched,
    classifier,
    data,
    header,
    logits,
    pasted,
    percent,
    photos,
    row,
    run_sections,
    top,
)
from torch import nn
from torch.nn import functional

import patchwash as pw
from patchwash.allocator import keep_freed_memory
from patchwash.attacks.trained_patch import universal_pose
from patchwash.audit.suite import STEALTH
from patchwash.clean.locator import Locator
from patchwash.data.patch_file import StoredPatch
from patchwash.scene.camera import gaussian_blur
from patchwash.train.patch_pool import make_patches
from patchwash.train.photos import Photos, find_photos, to_tensor
from patchwash.train.scenes import Scenes

STEPS = int(os.environ.get("STEPS", 300))


class Scored(Locator):
    """Masks wherever a function of the images is above 0."""

    def __init__(self, score):
        super().__init__()
        self.score = score

    def forward(self, images):
        return self.score(images.detach()) > 0


def cleaner_with(score):
    cleaner = pw.Cleaner()
    cleaner.locator = Scored(score)
    return cleaner


def with_tvr():
    learned, tvr = pw.Cleaner(), pw.Cleaner("tvr")
    return cleaner_with(lambda images: learned.score(images).maximum(tvr.score(images)))


def smoothed():
    """The image and a blurred copy, on which small changes count for little, must both pass."""
    score = pw.Cleaner().score
    blurred = lambda images: gaussian_blur(images, images.new_ones(len(images))).clamp(0, 1)  # noqa: E731
    return cleaner_with(lambda images: score(images).maximum(score(blurred(images))))


def randomised():
    """A seeded turn, mirror and order of colours. The attacker knows all but the next draw."""
    score, rng = pw.Cleaner().score, random.Random(0)

    def drawn(images):
        turns, flips = rng.randrange(4), rng.choice(((), (3,)))
        seen = images[:, rng.sample(range(3), 3)].flip(flips).rot90(turns, (2, 3))
        return score(seen).rot90(-turns, (2, 3)).flip(flips)

    return cleaner_with(drawn)


@cache
def pretrained_features():
    """A small head on the third stage of a frozen ResNet-18 of another training run."""
    model, rng = pw.load_classifier("timm/resnet18.a1_in1k").requires_grad_(False), random.Random(0)
    stages = nn.Sequential(*list(model.net.children())[:7]).to(memory_format=torch.channels_last)
    head = nn.Sequential(nn.BatchNorm2d(256), nn.Conv2d(256, 64, 1), nn.ReLU(), nn.Conv2d(64, 4, 1))

    def score(images):
        cells = functional.pixel_shuffle(head(stages((images - 0.45) / 0.225)), 2)
        return functional.interpolate(cells, images.shape[2:], mode="bilinear")

    backgrounds = Photos(find_photos([data("photos-train")]), 224)
    pool = make_patches([classifier()], backgrounds, 96, 0, lambda _: None)
    scenes = Scenes(backgrounds, [(pool, 1)])
    optimizer = torch.optim.Adam(head.parameters(), 3e-3)
    for _ in range(250):
        images, masks = map(
            to_tensor, zip(*(scenes.make(128, rng) for _ in range(12)), strict=True)
        )
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(score(images), masks).backward()
        optimizer.step()
    head.eval().requires_grad_(False)
    return cleaner_with(score)


DESIGNS = {
    "shipped": pw.Cleaner,
    "rounds": lambda: pw.Cleaner(weights=os.environ["HARDENED"]),
    "with-tvr": with_tvr,
    "smoothed": smoothed,
    "randomised": randomised,
    "pretrained": pretrained_features,
}


def designs():
    """ResNet-18's top-1 on 250 photos (targets: 0.4 points lost; 80% of clean accuracy kept)"""
    images, labels = photos(250)
    header("Design", "Clean", "Clean untouched", "Attacked", "Patch pixels found")
    row("no cleaner", percent(top(logits(images), labels)), "", "", "")
    for name in os.environ.get("DESIGNS", " ".join(DESIGNS)).split():
        cleaner = DESIGNS[name]()
        options = {"defense": cleaner, "stealth": STEALTH, "steps": STEPS, "batch_size": 8}
        options["eot_samples"] = 1  # each step meets a new draw anyway
        trained = pw.attacks.universal_patch(classifier(), *photos(300, "photos-train"), **options)
        stored = StoredPatch(name, trained.patch, trained.outline, {})
        attacked, masks, _ = pasted(images, [stored], pose=universal_pose(1))
        clean, left = batched(cleaner, images), top(logits(batched(cleaner, attacked)), labels)
        untouched, found = (clean == images).flatten(1).all(1), batched(cleaner.locate, attacked)
        cells = percent(top(logits(clean), labels)), percent(untouched), percent(left, True)
        row(name, *cells, percent(found[masks]))


if __name__ == "__main__":
    keep_freed_memory()
    run_sections(designs)
