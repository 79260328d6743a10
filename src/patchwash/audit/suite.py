"""The attacks that an audit runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from patchwash.attacks import lavan, patch_search
from patchwash.attacks.batch import Batch
from patchwash.attacks.descent import Descent
from patchwash.attacks.goals import Fool
from patchwash.attacks.ready_made import ready_threat
from patchwash.attacks.result import even_if_blind
from patchwash.attacks.victim import Victim
from patchwash.audit.defenses import Defense
from patchwash.audit.presets import Preset
from patchwash.data.patch_file import StoredPatch
from patchwash.guard.evasion import GuardVictim
from patchwash.scene.pose import Pose
from patchwash.threats.ball import Ball

Family = Literal[
    "clean",
    "control",  # a random change
    "transfer",  # made without knowing the defence
    "aware",  # one patch for all images, made against the defence
    "white-box",  # for each image, by gradients
    "black-box",  # likewise, by scores alone
    "longer",  # white-box with more steps
    "budget",  # other sizes: for the curve, and inside a norm's budget for the worst case
]

STEALTH = 2.0
LONGER = 4
_DISGUISED = {"stealth": STEALTH / 4, "disguise": True}


@dataclass(frozen=True)
class Attempt:
    """An attack's output, before any pipeline is scored on it."""

    images: Tensor
    mask: Tensor | None = None
    targets: Tensor | None = None
    inconclusive: Tensor | None = None


@dataclass(frozen=True)
class Attack:
    name: str
    family: Family
    #: Called with the batch, its images' positions in the data, and a seed.
    run: Callable[[Batch, list[int], int], Attempt]
    #: The upright square that holds all that it changes, if there is one; 0 inside a norm's budget.
    reach: int | None = None
    universal: bool = False  #: trained on the audited data, so only scored on other images
    budget: float | None = None  #: its place on the curve: a share of the area, or a norm


CLEAN = Attack("clean", "clean", lambda batch, positions, seed: Attempt(batch.images), reach=0)


def pasting(
    name: str,
    family: Family,
    patches: list[StoredPatch],
    copies: int,
    pose: Pose | None = None,
    universal: bool = False,
) -> Attack:
    """Paste the patches in turn, one to an image."""
    threats = [ready_threat(each.colours, each.outline, copies, pose, None) for each in patches]

    def run(batch: Batch, positions: list[int], seed: int) -> Attempt:
        generator, outputs = torch.Generator().manual_seed(seed), []
        for image, label, position in zip(batch.images, batch.labels, positions, strict=True):
            threat, parameters = threats[position % len(threats)]
            threat.check_fit(batch.images)
            draws = threat.draw(1, generator, image.device)
            outputs.append(threat.apply(parameters.to(image), image[None], label[None], draws)[:2])
        # A patch without a target gets the true label, which is left out of targeted success.
        targets = [patches[position % len(patches)].target for position in positions]
        labels = [
            y if t is None else t for t, y in zip(targets, batch.labels.tolist(), strict=True)
        ]
        images, masks = (torch.cat(each) for each in zip(*outputs, strict=True))
        return Attempt(images, masks, batch.labels.new_tensor(labels))

    reach = max(threat.pose.reach(threat.outline.shape) for threat, _ in threats)
    return Attack(name, family, run, reach if copies == 1 else None, universal)


def random_control(side: int, copies: int, seed: int) -> Attack:
    noise = torch.randint(256, (8, 3, side, side), generator=torch.Generator().manual_seed(seed))
    patches = [StoredPatch("noise", each / 255, torch.ones(side, side), {}) for each in noise]
    return pasting("random patch", "control", patches, copies)


def white_box_options(defense: Defense, side: int) -> dict[str, dict[str, Any]]:
    """Per-image attacks that suit the defence, the likeliest to win first."""
    cleaner = defense.cleaner
    # On TVR's grid, pieces on the corners of its blocks touch every block and lift the fence.
    pieces: dict[str, Any] = {
        "patch_count": next(
            n * n for n in (4, 3, 2, 1) if (side // n * n) ** 2 >= 0.8 * side * side
        ),
        "pose": Pose(shift=0.01, grid=True),
    }
    if isinstance(defense.victim, GuardVictim):
        stealth = _DISGUISED if hasattr(cleaner, "score") else {}
        return {
            "slipping past": {"tactic": "slip", **stealth},
            "slipping past, scattered": {"tactic": "slip", **stealth, **pieces},
            "luring the window": {"tactic": "lure", **stealth},
            "whole guard": stealth,
        }
    if cleaner is None:
        return {"LaVAN": {}, "scattered pieces": pieces}
    plain: dict[str, Any] = {
        "scattered pieces": pieces,
        "BPDA": {},
        "own gradient": {"through": "gradient"},
    }
    if not hasattr(cleaner, "score"):
        return {name: plain[name] for name in ("BPDA", "own gradient", "scattered pieces")}
    hiding: dict[str, Any] = {
        "hiding, disguised": _DISGUISED,
        "hiding": {"stealth": STEALTH},
        "hiding, smooth": {"stealth": STEALTH / 4, "smooth": 3},
        "hiding, scattered": {"stealth": STEALTH, **pieces},
    }
    if getattr(cleaner, "method", None) in ("learned", "tvr"):
        del plain["own gradient"]  # a hard mask has none, and without a mask it equals BPDA
    return hiding | plain


def per_image(defense: Defense, side: int, preset: Preset) -> list[Attack]:
    attacks, steps = [], preset.steps
    for name, options in white_box_options(defense, side).items():
        attacks.append(_lavan(name, "white-box", defense.victim, side, steps, options))
        steps = preset.steps if preset.thorough else preset.steps // 2
    return attacks


def longer(defense: Defense, name: str, side: int, preset: Preset) -> Attack:
    options = white_box_options(defense, side)[name]
    steps = LONGER * preset.steps
    return _lavan(f"{name}, {LONGER}x the steps", "longer", defense.victim, side, steps, options)


def search(defense: Defense, side: int, preset: Preset) -> Attack:
    run = calling(patch_search, defense.victim, patch_size=side, queries=preset.queries)
    return Attack("random search", "black-box", run, side)


def budgets(defense: Defense, name: str, side: int, preset: Preset, pixels: int) -> list[Attack]:
    """The named attack with smaller patches, and an attack on the whole image."""
    attacks = [
        replace(
            _lavan(
                f"{size} px",
                "budget",
                defense.victim,
                size,
                preset.steps,
                white_box_options(defense, size)[name],
            ),
            budget=size * size / pixels,
        )
        for size in sorted({max(1, side // share) for share in (4, 2, 1)})
    ]
    return [*attacks, replace(unlimited(defense.victim, preset), budget=1.0)]


def unlimited(victim: Victim, preset: Preset) -> Attack:
    def run(batch: Batch, positions: list[int], seed: int) -> Attempt:
        threat = Ball(1.0)
        descent = Descent(victim, threat, Fool(), LONGER * preset.steps, 0.05)
        with victim.session(seed, batch.images.device) as generator:
            draws = threat.draw(len(batch), generator, batch.images.device)
            return Attempt(descent.per_image(batch, batch.images, draws).parameters)

    return Attack("whole image", "budget", run)


def _lavan(
    name: str, family: Family, victim: Victim, side: int, steps: int, options: dict[str, Any]
) -> Attack:
    options = dict(options)
    if isinstance(victim, GuardVictim):
        victim = victim.using(options.pop("tactic", "whole"))
    run = calling(lavan, victim, patch_size=side, steps=steps, **options)
    return Attack(name, family, run, None if "patch_count" in options else side)


def calling(
    attack: Callable[..., Any], victim: Victim, **options: Any
) -> Callable[[Batch, list[int], int], Attempt]:
    def run(batch: Batch, positions: list[int], seed: int) -> Attempt:
        result = even_if_blind(attack)(victim, batch.images, batch.labels, seed=seed, **options)
        return Attempt(result.images, getattr(result, "mask", None), None, result.inconclusive)

    return run
