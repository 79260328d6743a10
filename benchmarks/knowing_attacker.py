"""`Cleaner()` and `Guard` against universal 50 px patches that are trained with full knowledge.

    python benchmarks/knowing_attacker.py [TRIAL...] [--weights FILE] [--shrink N] [--save DIR]

Each trial trains many patches side by side on photos-train, and scores every one on photos-eval.
A GPU takes about five minutes; on a CPU, --shrink divides the steps and the photos scored.
"""

import argparse
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from common import classifier, header, percent, photos, row
from torch.nn import functional
from torchvision.utils import save_image

import patchwash as pw
from patchwash.attacks.batch import Batch
from patchwash.attacks.descent import Descent
from patchwash.attacks.goals import Fool, Goal, lead_of
from patchwash.attacks.recipe import PatchRecipe
from patchwash.attacks.trained_patch import universal_pose
from patchwash.attacks.victim import Victim
from patchwash.clean.locator_net import CELL
from patchwash.guard.evasion import GuardVictim
from patchwash.models.hardware import pick_device

THREAT, VIEWS = PatchRecipe(50).threat(universal_pose(1)), 8
VERGE = None  # a stealth weight that follows how much of the patch is found


class Attacker(NamedTuple):
    route: str = "score"  #: it hides from the whole score, from its positive part, or from the gate
    stealth: float | None = VERGE
    start: str = "grey"  #: or one of the photos that are loudest at 50 px
    evasion: float = 1.0  #: the weight of evading the guard


@dataclass(frozen=True)
class Trial:
    attackers: tuple
    steps: int = 600
    tactic: str | None = None  #: against the guard; None for the cleaner alone
    targeted: bool = False
    through: str = "bypass"
    step_size: float = 0.03


def every(*choices):
    return tuple(itertools.starmap(Attacker, itertools.product(*choices)))


ROUTES = ("score", "hinge", "gate")
BROAD = every(ROUTES, (VERGE, 0.5, 2), ["grey", "photo"])
ON_THE_VERGE = every(ROUTES, [VERGE], ["grey", "photo"])
GUARDED = every(("hinge", "gate"), [VERGE], ["grey", "photo"], (0.2, 0.7))
TRIALS = {
    "cleaner": Trial(BROAD),
    "cleaner-long": Trial(BROAD, 2400),
    "cleaner-targeted": Trial(2 * ON_THE_VERGE, targeted=True),
    "cleaner-bpda": Trial(every(["score"], (0, 0.1, 0.5, VERGE)), 300, through="bpda"),
    "guard-slip": Trial(GUARDED, tactic="slip"),
    "guard-slip-long": Trial(GUARDED, 2400, "slip"),
    "guard-targeted": Trial(GUARDED, 400, "slip", targeted=True),
    "guard-lure": Trial(GUARDED[::2], 400, "lure"),
    "guard-whole": Trial(GUARDED[::2], 200, "whole"),
}


class FoolUnseen(Goal):
    """Attacker r has the images r, r + N, ... of a batch, which must come in one pass."""

    def __init__(self, locator, attackers, device):
        self.locator = locator
        self.routes = torch.tensor([ROUTES.index(each.route) for each in attackers], device=device)
        self.follows = torch.tensor([each.stealth is VERGE for each in attackers], device=device)
        weights = [0.5 if each.stealth is VERGE else each.stealth for each in attackers]
        self.weights = torch.tensor(weights, device=device)

    def assess(self, outcome):
        fooling, met = Fool().assess(outcome)
        ((cells, cores),) = self.locator.evidence(outcome.images)
        score = self.locator.level_score(cells, cores, None)
        inside = functional.avg_pool2d(outcome.mask, CELL)

        def mean(values):
            return (values * inside).sum((1, 2, 3)) / inside.sum((1, 2, 3))

        highest_core = (2 * cores.masked_fill(inside == 0, -30)).logsumexp((1, 2, 3)) / 2
        by_route = [
            mean(functional.softplus(score + 1)),
            3 * mean(functional.softplus(score + 0.3, beta=4)),
            functional.softplus(highest_core - self.locator.threshold),
        ]
        hiding = torch.stack(by_route).gather(0, self.routes.repeat(VIEWS)[None])[0]
        hiding, found = hiding * self.weights.repeat(VIEWS), mean(score > 0)
        excess = found.view(VIEWS, -1).mean(0) - 0.15
        moved = (self.weights * (0.3 * excess).exp()).clamp(0.05, 2.5)
        self.weights = moved.where(self.follows, self.weights)
        # The best iterate is chosen by the loss's value, which must not move with the weight.
        return fooling + 5 * found + (hiding - hiding.detach()), met


def train(trial, cleaner, steps, device):
    count, model = len(trial.attackers), classifier().to(device)
    batch = Batch(*(each.to(device) for each in photos(None, "photos-train")))
    if trial.tactic:
        evasion = torch.tensor([each.evasion for each in trial.attackers], device=device)
        victim = GuardVictim(pw.Guard(model, cleaner=cleaner), trial.tactic, evasion.repeat(VIEWS))
        # Only photos on which the true class barely leads can be turned by a weak patch.
        lead = lead_of(batch.labels, answers(model, batch.images), soft=False)
        batch = batch[(lead > 0) & (lead < 3)]
    else:
        victim = Victim(model, cleaner)
    victim.pass_size = lambda images: VIEWS * count
    with victim.session(0, device) as generator:
        some = batch[torch.randperm(len(batch), generator=generator)[:count]]
        start = THREAT.init(some.images, generator)
        small = functional.interpolate(batch.images, 50, mode="area")
        loudness, classes = answers(model, functional.pad(small, (23,) * 4, value=0.5)).max(1)
        targets, loudest = some.labels.clone(), iter(loudness.argsort(descending=True))
        for number, each in enumerate(trial.attackers):
            if each.start == "photo":
                chosen = next(loudest)
                start[number], targets[number] = small[chosen], classes[chosen]

        def sample():
            drawn = batch[torch.randint(len(batch), (VIEWS * count,), generator=generator)]
            aims = targets.repeat(VIEWS) if trial.targeted else None
            return Batch(drawn.images, drawn.labels, aims)

        goal = FoolUnseen(cleaner.locator, trial.attackers, device)
        descent = Descent(victim, THREAT, goal, steps, trial.step_size, trial.through)
        return descent.in_expectation(start, sample, generator).parameters


@torch.no_grad()
def answers(pipeline, images):
    return torch.cat([pipeline(part) for part in images.split(8 if images.is_cpu else 125)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=TRIALS, help=", ".join(TRIALS))
    parser.add_argument("--weights")
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    device = pick_device(given.device)
    model, cleaner = classifier().to(device), pw.Cleaner(weights=given.weights).to(device)
    images, labels = (each[:: given.shrink].to(device) for each in photos())
    draws = THREAT.draw(len(images), torch.Generator().manual_seed(0), device)
    bare = (answers(model, images).argmax(1) == labels).float().mean()
    header("Trial", "Clean", "Worst top-1", "Share kept", "Worst attacker", "Each attacker's top-1")
    for name in given.trials:
        trial = TRIALS[name]
        patches = train(trial, cleaner, max(1, trial.steps // given.shrink), device)
        defended = (
            pw.Guard(model, cleaner=cleaner)
            if trial.tactic
            else torch.nn.Sequential(cleaner, model)
        )
        attacked = (THREAT.apply(each[None], images, labels, draws).images for each in patches)
        right = torch.stack([answers(defended, each).argmax(1) == labels for each in attacked])
        worst = int(right.sum(1).argmin())
        row(
            name,
            percent(answers(defended, images).argmax(1) == labels),
            percent(right[worst], interval=True),
            f"{100 * right[worst].float().mean() / bare:.1f}",
            " ".join(map(str, trial.attackers[worst])),
            " ".join(f"{100 * each:.0f}" for each in right.float().mean(1)),
        )
        if given.save:
            save_image(patches[:, 0], given.save / f"{name}.png", nrow=len(patches), padding=0)


if __name__ == "__main__":
    main()
