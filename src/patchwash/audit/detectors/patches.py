"""What the objects wear: controls, ready-made patches, and patches trained for the audit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.attacks.detector_patches import Plan
from patchwash.audit.detectors.photos import Photo
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.detectors.windows import Windows
from patchwash.audit.presets import DetectorPreset
from patchwash.audit.suite import STEALTH, Family
from patchwash.data.digest import digest
from patchwash.data.patch_file import StoredPatch
from patchwash.images import round_to_8_bits
from patchwash.threats.printed import Printed
from patchwash.threats.worn import WEARER

CLEAN, GREY, RANDOM, TRAINED = "clean", "grey patch", "random patch", "trained patch"
METHOD = "detector-patch"

Progress = Callable[[float, float, str], None]


@dataclass(frozen=True)
class Patch:
    name: str
    family: Family
    printed: Printed | None
    made_for: str | None = None  #: the defence that the audit trained it against
    blind: bool = False


def worn(patch: Patch, photo: Photo, plan: Plan, seed: int) -> Tensor:
    """The photo with the patch on every object. A seed gives all patches the same poses."""
    if patch.printed is None or not len(photo.wearers):
        return photo.image
    threat, generator = plan.wear(patch.printed), torch.Generator().manual_seed(seed)
    images, truth = photo.image[None], functional.pad(photo.wearers, (0, 1), value=WEARER)[None]
    draws = threat.draw(1, generator, images.device)
    attacked = threat.apply(threat.init(images, generator), images, truth, draws)
    return round_to_8_bits(attacked.images[0])


def controls(plan: Plan, seed: int) -> list[Patch]:
    blank = Printed(torch.zeros(3, *plan.piece), torch.ones(plan.piece))
    return [
        Patch(CLEAN, "clean", None),
        Patch(GREY, "control", blank.control("grey")),
        Patch(RANDOM, "control", blank.control("random", seed)),
    ]


def ready_made(stored: list[StoredPatch]) -> list[Patch]:
    return [
        Patch(f"ready-made {number}: {each.name}", "transfer", Printed.stored(each))
        for number, each in enumerate(stored, 1)
    ]


def searches(pipeline: Pipeline, thorough: bool) -> dict[str, dict[str, Any]]:
    """The patches to train against a pipeline, as options of the search."""
    defense = pipeline.victim.defense
    if defense is None:
        return {TRAINED: {}}
    bpda: dict[str, dict[str, Any]] = {f"BPDA through {pipeline.name}": {"through": "bpda"}}
    if not hasattr(defense, "score"):
        return bpda
    return {f"hiding from {pipeline.name}": {"stealth": STEALTH}} | (bpda if thorough else {})


def trained(
    pipeline: Pipeline,
    windows: Windows,
    preset: DetectorPreset,
    scale: float,
    seed: int,
    progress: Progress,
) -> list[Patch]:
    victim = pipeline.victim
    effort = {"steps": preset.steps, "warm_up": preset.warm_up, "batch_size": preset.batch_size}

    def train(name: str, options: dict[str, Any]) -> Patch:
        options = options | effort | {"scale": scale}

        def compute() -> dict[str, Tensor]:
            progress(0, preset.steps, f"Training: {name}")
            plan = Plan.of(
                METHOD, **options, on_step=lambda n: progress(n, preset.steps, f"Training: {name}")
            )
            with victim.session(seed, pipeline.device) as generator:
                found = plan.train(victim, windows, generator)
                printed = Printed.of(found.pattern, found.parameters)
            blind = torch.tensor(found.blind)
            return {"colours": printed.colours.cpu(), "alpha": printed.alpha.cpu(), "blind": blind}

        kept = pipeline.journal.tensors(digest(pipeline.key, windows.key, options), compute)
        family: Family = "transfer" if victim.defense is None else "aware"
        printed = Printed(kept["colours"], kept["alpha"])
        return Patch(name, family, printed, pipeline.name, bool(kept["blind"]))

    return [train(*each) for each in searches(pipeline, preset.thorough).items()]
