"""Guard with ResNet-18: python benchmarks/guard.py [clean] [universal] [per_image]

Patches are trained on photos-train and scored on photos-eval. Attacks are scored with the model
and the filler in bfloat16 where the hardware has it.
"""

import time
from functools import cache

import torch
from common import batched, classifier, header, logits, percent, photos, row, run_sections, top
from torch import nn

import patchwash as pw
from patchwash.attacks.batch import Batch
from patchwash.attacks.goals import lead_of
from patchwash.attacks.recipe import PatchRecipe
from patchwash.attacks.trained_patch import train_universal, universal_pose
from patchwash.guard.evasion import GuardVictim
from patchwash.models.hardware import has_fast_bfloat16
from patchwash.models.quick.fold import fold_batch_norm
from patchwash.models.quick.search import in_own_precision, lay_out

CPU = torch.device("cpu")
#: Without `stealth` the cleaner is switched off, as if the patch had got past it for free.
UNIVERSAL = {
    "slip, 1000 steps": {"tactic": "slip", "weight": 0.7, "steps": 1000, "seed": 1},
    "slip, 250 steps": {"tactic": "slip", "weight": 0.5, "steps": 250},
    "slip, hiding": {"tactic": "slip", "weight": 0.3, "steps": 250, "stealth": 0.5, "seed": 2},
    "slip, targeted": {"tactic": "slip", "weight": 0.3, "steps": 200, "target": 956},
    "lure": {"tactic": "lure", "weight": 1.0, "steps": 250},
}


def guard(cleans, quick=False):
    model = classifier()
    dtype = torch.bfloat16 if quick and has_fast_bfloat16(CPU) else torch.float32
    made = pw.Guard(
        lay_out(fold_batch_norm(model), dtype) if quick else model,
        cleaner=None if cleans else nn.Identity(),
    )
    made.filler.to(dtype)
    return made


def quick_logits(images):
    return batched(in_own_precision(guard(False, quick=True).model), images)


def clean():
    """Clean photos"""
    images, labels = photos()
    guarded, seen = guard(cleans=True), []
    started = time.process_time()
    plain = top(logits(images), labels)
    halfway = time.process_time()
    with guarded.model.register_forward_pre_hook(lambda _, given: seen.append(len(given[0]))):
        right = top(batched(guarded, images), labels)
    cost = (time.process_time() - halfway) / (halfway - started)
    header("Model", "Guard", "Lost", "Gained", "Passes", "CPU time in passes")
    lost, gained = int((plain & ~right).sum()), int((right & ~plain).sum())
    row(percent(plain), percent(right), lost, gained, sum(seen) / len(images), f"{cost:.1f}")


@cache
def close_calls():
    """Only photos on which the true class barely leads can be turned by a weak patch."""
    images, labels = photos(None, "photos-train")
    lead = lead_of(labels, quick_logits(images), soft=False)
    return Batch(images, labels)[(lead > 0) & (lead < 3)]


def train(tactic, weight, steps, stealth=0.0, target=None, seed=0):
    victim, batch = GuardVictim(guard(cleans=bool(stealth)), tactic, weight), close_calls()
    batch = Batch.checked(batch.images, batch.labels, target)
    recipe = PatchRecipe(50, stealth=stealth)
    with victim.session(seed, CPU) as generator:
        found = train_universal(victim, recipe, batch.__getitem__, len(batch), steps, 4, generator)
    return found[1].parameters[0, 0]


@cache
def clean_accuracy(count):
    images, labels = (each[:count] for each in photos())
    return top(quick_logits(images), labels).float().mean()


def score(name, patch, cleans, count=500):
    images, labels = (each[:count] for each in photos())
    threat = PatchRecipe(50).threat(universal_pose(1))
    draws = threat.draw(len(images), torch.Generator().manual_seed(0), CPU)
    attacked = batched(lambda x, d: threat.apply(patch[None, None], x, None, d)[0], images, draws)
    right = top(batched(guard(cleans, quick=True), attacked), labels)
    kept = 100 * right.float().mean() / clean_accuracy(count)
    row(name, "on" if cleans else "off", count, percent(right, interval=True), f"{kept:.1f}")


def universal():
    """One 50 px patch for all photos, within 0.2 of the centre and turned up to 20 degrees"""
    header("Attack", "Cleaner", "Photos", "Top-1 %", "Share of the model's clean accuracy")
    for name, settings in UNIVERSAL.items():
        score(name, train(**settings), "stealth" in settings)


def per_image():
    """A 50 px patch for each photo, anywhere, against the whole guard"""
    images, labels = (each[:32] for each in photos())
    victim = GuardVictim(guard(cleans=True))
    header("Attack", "Photos", "Top-1 %")
    standing = top(victim.logits(images)[0].detach(), labels)
    row("none", 32, percent(standing))
    for tactic, weight, steps in (("slip", 0.3, 40), ("whole", 1.0, 20)):
        if standing.any():
            some = images[standing], labels[standing]
            result = pw.attacks.lavan(victim.using(tactic, weight), *some, steps=steps, stealth=0.5)
            standing[standing.clone()] = ~result.success
        row(f"and {tactic}, {steps} steps", 32, percent(standing, interval=True))
    some = images[:16], labels[:16]
    found = pw.attacks.patch_search(guard(True, quick=True), *some, queries=40)
    row("search without gradients, 40 queries", 16, percent(~found.success, interval=True))
    certified = pw.certify.patch_cleanser(classifier(), images, labels, patch_size=65)
    row("PatchCleanser, 65 px, clean", 32, percent(certified.prediction == labels))
    row("PatchCleanser, 65 px, certified", 32, percent(certified.certified, interval=True))


if __name__ == "__main__":
    run_sections(clean, universal, per_image)
