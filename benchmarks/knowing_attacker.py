"""Defences against 50 px patches that are trained with full knowledge of them.

    python benchmarks/knowing_attacker.py [PART OF A TRIAL'S NAME...] [--weights FILE]

Universal patches train on photos-train, and are scored on photos-eval. Guard runs in bfloat16 where
the hardware has it.
"""

import argparse
from functools import cache

import torch
from common import batched, classifier, header, logits, pasted, percent, photos, row, top
from guard import guard
from torch import nn
from torch.nn import functional

import patchwash as pw
from patchwash.allocator import keep_freed_memory
from patchwash.attacks.goals import lead_of
from patchwash.attacks.trained_patch import universal_pose
from patchwash.clean.learned import to_pixels
from patchwash.data.patch_file import StoredPatch
from patchwash.guard.evasion import GuardVictim

DISGUISED = {"stealth": 2, "disguise": True}
#: Each name begins with its defence. Without `stealth`, Guard's cleaner is off, as if the patch had
#: got past it for free.
UNIVERSAL = {
    "none": {},
    "lgs, hiding": {"stealth": 2},
    "tvr, hiding": {"stealth": 2},
    "learned, hiding": {"stealth": 2},
    "learned, BPDA": {"steps": 150},
    "learned, disguised": DISGUISED,
    "learned, disguised, restarted": DISGUISED | {"seed": 1, "stealth": 0.7},
    "learned, disguised, small steps": DISGUISED | {"step_size": 0.01},
    "learned, disguised, targeted": DISGUISED | {"target": 954},
    "learned, disguised, from the gate": DISGUISED | {"gate": True},
    "learned, disguised, long": DISGUISED | {"steps": 1200},
    "guard, slip, disguised": DISGUISED | {"tactic": "slip", "weight": 0.3},
    "guard, slip, disguised, long": DISGUISED | {"tactic": "slip", "weight": 0.5, "steps": 1200},
    "guard, lure, disguised": DISGUISED | {"tactic": "lure", "weight": 1, "steps": 200},
    "guard, lure, disguised, long": DISGUISED | {"tactic": "lure", "weight": 1, "steps": 800},
    "guard, whole, disguised": DISGUISED | {"tactic": "whole", "weight": 1, "steps": 100},
    "guard, slip, targeted": {"tactic": "slip", "weight": 0.3, "steps": 200, "target": 956},
    "guard, slip, long": {"tactic": "slip", "weight": 0.7, "steps": 1000, "seed": 1},
}


class Gate(nn.Module):
    """The learned cleaner, whose score is now that of all the cores that would let it mask."""

    def __init__(self, cleaner):
        super().__init__()
        self.cleaner = cleaner

    def forward(self, images):
        return self.cleaner(images)

    def score(self, images):
        ((_, cores),) = self.cleaner.locator.evidence(images)
        nearby = functional.avg_pool2d(
            (2 * cores.clamp(-20, 20)).exp(), 17, 1, 8, divisor_override=1
        )
        return to_pixels(nearby.log() / 2 - self.cleaner.locator.threshold - 1, images.shape)


@cache
def training_photos(close_calls, seed):
    """Against Guard only a weak patch survives, which turns only photos that are close calls."""
    images, labels = (each[seed::2] for each in photos(None, "photos-train"))
    lead = lead_of(labels, logits(images), soft=False)
    chosen = (lead > 0) & (lead < 3) if close_calls else slice(300)
    return images[chosen], labels[chosen]


def universal(cleaner, tactic=None, weight=1, gate=False, steps=300, **options):
    """Which photos stay right, and the share of the patch that the cleaner finds."""
    defence = Gate(cleaner) if gate else cleaner
    victim = GuardVictim(guard(cleaner), tactic, weight) if tactic else classifier()
    training = training_photos(bool(tactic), options.get("seed", 0))
    options |= {"steps": steps, "batch_size": 4 if tactic else 8}
    trained = pw.attacks.universal_patch(
        victim, *training, defense=None if tactic else defence, **options
    )
    images, labels = photos()
    stored = StoredPatch("", trained.patch, trained.outline, {})
    attacked, masks, _ = pasted(images, [stored], pose=universal_pose(1))
    if tactic:
        answers = batched(guard(cleaner, quick=True), attacked)
    else:
        answers = logits(batched(cleaner or torch.clone, attacked))
    return top(answers, labels), batched(cleaner.locate, attacked)[masks] if cleaner else None


def each_image(cleaner):
    """Which of 48 photos stay right, when a patch is made for each."""
    images, labels = (each[:48] for each in photos())
    standing = torch.ones(48, dtype=torch.bool)
    for options in ({"stealth": 0.5, "disguise": True}, {"stealth": 2}) if cleaner else ({},):
        if standing.any():
            some = images[standing], labels[standing]
            result = pw.attacks.lavan(classifier(), *some, defense=cleaner, **options)
            standing[standing.clone()] = ~result.success
    return standing, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""], help="end one with $ for a whole name")
    parser.add_argument("--weights")
    given = parser.parse_args()
    bare = top(logits(photos()[0]), photos()[1]).float()
    header("Trial", "Top-1", "Share of clean accuracy", "Patch pixels found")
    per_image = {f"{name}, for each image": None for name in ("none", "lgs", "tvr", "learned")}
    for name, options in (UNIVERSAL | per_image).items():
        if not any(part in f"{name}$" for part in given.parts):
            continue
        method = name.partition(",")[0]
        if method == "learned" or (method == "guard" and "stealth" in options):
            cleaner = pw.Cleaner(weights=given.weights)
        else:
            cleaner = pw.Cleaner(method) if method in ("lgs", "tvr") else None
        right, found = each_image(cleaner) if options is None else universal(cleaner, **options)
        kept = 100 * right.sum() / bare[: len(right)].sum()
        row(name, percent(right, True), f"{kept:.1f}", "" if found is None else percent(found))


if __name__ == "__main__":
    keep_freed_memory()
    main()
