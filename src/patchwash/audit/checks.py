"""Sanity checks: signs that a good figure comes from a failed attack (Carlini et al., 2019)."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch

from patchwash.attacks.batch import Batch
from patchwash.attacks.victim import Victim, judge_logits
from patchwash.audit.suite import Family
from patchwash.audit.trials import Trials

_SMALL_CHANGE = 0.05  # of accuracy
_PROBE_STEP = 1 / 255
_KEPT_PROMISE = 0.1  # a gradient of noise promises a steep fall, and delivers none


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str


Finding = tuple[bool | None, str]


def run_checks(trials: Trials, count: int) -> list[Check]:
    findings = {
        "more steps change little": _more_steps(trials, count),
        "success rises with the budget": _rises_with_budget(trials),
        "success is total without a limit": _total_without_limit(trials),
        "white-box beats transfer, noise and search": _white_box_wins(trials, count),
        "gradients exist": _gradients_exist(trials),
        "certified accuracy is not above attacked accuracy": _certificates_hold(trials),
    }
    return [
        Check(name, "not run" if ok is None else "passed" if ok else "failed", detail)
        for name, (ok, detail) in findings.items()
    ]


def gradient_helps(victim: Victim, batch: Batch, seed: int) -> list[bool]:
    """For each image, whether the pipeline's own gradient leads downhill as it says."""
    with victim.session(seed, batch.images.device):
        with torch.enable_grad():
            images = batch.images.clone().requires_grad_()
            logits = victim.search_logits(images, "gradient")
            loss, _ = judge_logits(logits, images, batch)
            if not loss.requires_grad:
                return [False] * len(batch)
            (gradient,) = torch.autograd.grad(loss.sum(), images, materialize_grads=True)
        gradient = gradient.nan_to_num()
        sides = [(images + s * _PROBE_STEP * gradient.sign()).clamp(0, 1) for s in (-1, 1)]

        def loss_at(side: torch.Tensor) -> torch.Tensor:
            if not victim.is_random:
                return victim.judge(side, batch)[0]
            with victim.session(seed, side.device):  # the same draws on both sides
                return judge_logits(victim.search_logits(side, "gradient"), side, batch)[0]

        down, up = map(loss_at, sides)
        promised = (gradient * (sides[1] - sides[0])).sum((1, 2, 3))
        # An image that is already far past the boundary has no loss left to lower.
        return ((up - down > _KEPT_PROMISE * promised) | (loss < 1e-6)).tolist()


def inconclusive_images(trials: Trials) -> set[int]:
    """Those that were attacked one by one, but by no attack that had a signal to follow."""
    adaptive = trials.of("white-box") or trials.of("black-box")
    records = [record for trial in adaptive for record in trial.records]
    return {r.image for r in records} - {r.image for r in records if not r.inconclusive}


def _gain_over_white_box(trials: Trials, family: Family, count: int) -> tuple[float, int, int]:
    """The accuracy that this attack would take from all survivors, judged by those it tried."""
    records = [record for trial in trials.of(family) for record in trial.records]
    won = sum(not record.correct for record in records)
    survivors = count - len(trials.broken("clean", "white-box"))
    return (won / len(records) * survivors / count if records else 0), won, len(records)


def _more_steps(trials: Trials, count: int) -> Finding:
    if not trials.of("longer"):
        return None, "needs gradients and images to attack"
    gain, won, tried = _gain_over_white_box(trials, "longer", count)
    if not tried:
        return True, "no image survived the shorter attacks"
    detail = f"a longer attack broke {won} of {tried} survivors, worth about {gain:.0%} of accuracy"
    return gain <= _SMALL_CHANGE, detail


def _budget_curve(trials: Trials) -> list[tuple[int, int]]:
    tried = [trial.records for trial in trials.of("budget") if trial.records]
    return [(sum(not r.correct for r in records), len(records)) for records in tried]


def _rises_with_budget(trials: Trials) -> Finding:
    curve = _budget_curve(trials)
    if not curve:
        return None, "needs gradients and images to attack"
    tried = curve[0][1]
    wins = [won for won, among in curve if among == tried]
    # Attacks start at random, which costs an image now and then.
    ok = all(after >= before - max(1, tried // 8) for before, after in pairwise(wins))
    return ok, f"growing budgets broke {', '.join(map(str, wins))} of {tried}"


def _total_without_limit(trials: Trials) -> Finding:
    curve = _budget_curve(trials)
    if not curve:
        return None, "needs gradients and images to attack"
    won, tried = curve[-1]
    return won == tried, f"changing the whole image broke {won} of {tried}"


def _white_box_wins(trials: Trials, count: int) -> Finding:
    if not trials.of("white-box"):
        return None, "needs gradients and images to attack"
    white_box = trials.broken("clean", "white-box")
    gain, won, tried = _gain_over_white_box(trials, "black-box", count)
    if gain > _SMALL_CHANGE:
        return False, f"a search without gradients broke {won} of {tried} white-box survivors"
    for trial in trials.of("control", "transfer", "aware"):
        # Several full-sized patches are a larger budget than the white-box attacks had.
        if trial.attack.reach is not None and trial.records:
            theirs = sum(not record.correct for record in trial.records)
            ours = sum(record.image in white_box for record in trial.records)
            if theirs - ours > _SMALL_CHANGE * len(trial.records):
                return False, f"{trial.attack.name} broke {theirs} images, white-box only {ours}"
    return True, "no weaker attacker did clearly better"


def _gradients_exist(trials: Trials) -> Finding:
    helps = trials.gradient_helps
    if not helps:
        return None, "the model is a black box, or the images came attacked"
    if blind := inconclusive_images(trials):
        return False, f"no attack had a usable gradient on {len(blind)} images"
    detail = f"the pipeline's own gradient pointed downhill on {sum(helps)} of {len(helps)} images"
    return sum(helps) >= 0.75 * len(helps), detail


def _certificates_hold(trials: Trials) -> Finding:
    if not trials.certified:
        return None, "this defence gives no certificate"
    covered = [
        trial
        for trial in trials.by_name.values()
        if trial.attack.reach is not None and trial.attack.reach <= trials.certified_reach
    ]
    broken = {
        r.image for t in covered for r in t.records if not r.correct and trials.certified[r.image]
    }
    detail = (
        f"{len(broken)} of {sum(trials.certified)} certified images fell to the "
        f"{len(covered)} attacks that the certificate covers"
    )
    return not broken, detail
