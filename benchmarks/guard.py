"""Guard with ResNet-18: python benchmarks/guard.py [clean] [per_image]"""

import time

import torch
from common import batched, classifier, header, logits, percent, photos, row, run_sections, top
from torch import nn

import patchwash as pw
from patchwash.guard.evasion import GuardVictim
from patchwash.models.hardware import has_fast_bfloat16
from patchwash.models.quick.fold import fold_batch_norm
from patchwash.models.quick.search import lay_out

CPU = torch.device("cpu")


def guard(cleaner, quick=False):
    model = classifier()
    dtype = torch.bfloat16 if quick and has_fast_bfloat16(CPU) else torch.float32
    made = pw.Guard(
        lay_out(fold_batch_norm(model), dtype) if quick else model,
        cleaner=cleaner or nn.Identity(),
    )
    made.filler.to(dtype)
    return made


def clean():
    """Clean photos"""
    images, labels = photos()
    guarded, seen = guard(pw.Cleaner()), []
    started = time.process_time()
    plain = top(logits(images), labels)
    halfway = time.process_time()
    with guarded.model.register_forward_pre_hook(lambda _, given: seen.append(len(given[0]))):
        right = top(batched(guarded, images), labels)
    cost = (time.process_time() - halfway) / (halfway - started)
    header("Model", "Guard", "Lost", "Gained", "Passes", "CPU time in passes")
    lost, gained = int((plain & ~right).sum()), int((right & ~plain).sum())
    row(percent(plain), percent(right), lost, gained, sum(seen) / len(images), f"{cost:.1f}")


def per_image():
    """A 50 px patch for each photo, anywhere, against the whole guard"""
    images, labels = (each[:32] for each in photos())
    victim = GuardVictim(guard(pw.Cleaner()))
    header("Attack", "Photos", "Top-1 %")
    standing = top(victim.logits(images)[0].detach(), labels)
    row("none", 32, percent(standing))
    for tactic, weight, steps in (("slip", 0.3, 40), ("whole", 1.0, 20)):
        if standing.any():
            some = images[standing], labels[standing]
            result = pw.attacks.lavan(
                victim.using(tactic, weight), *some, steps=steps, stealth=0.5, disguise=True
            )
            standing[standing.clone()] = ~result.success
        row(f"and {tactic}, {steps} steps", 32, percent(standing, interval=True))
    some = images[:16], labels[:16]
    found = pw.attacks.patch_search(guard(pw.Cleaner(), quick=True), *some, queries=40)
    row("search without gradients, 40 queries", 16, percent(~found.success, interval=True))
    certified = pw.certify.patch_cleanser(classifier(), images, labels, patch_size=65)
    row("PatchCleanser, 65 px, clean", 32, percent(certified.prediction == labels))
    row("PatchCleanser, 65 px, certified", 32, percent(certified.certified, interval=True))


if __name__ == "__main__":
    run_sections(clean, per_image)
