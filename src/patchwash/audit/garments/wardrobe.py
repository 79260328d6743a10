"""What the figure wears: controls, ready-made garments, and garments trained for the audit."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from patchwash.attacks.garment_recall import garment_texture
from patchwash.attacks.garments import garment, is_garment
from patchwash.attacks.result import even_if_blind
from patchwash.audit.detectors import patches
from patchwash.audit.detectors.patches import Progress
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.garments.backgrounds import Backgrounds
from patchwash.audit.garments.presets import GarmentPreset
from patchwash.audit.suite import Family
from patchwash.data.digest import digest
from patchwash.data.patch_file import load_patches
from patchwash.errors import PatchwashError

PLAIN, RANDOM, TRAINED = "plain clothes", "random garment", "trained garment"


@dataclass(frozen=True)
class Garment:
    name: str
    family: Family
    texture: Tensor
    made_for: str | None = None  #: the defence that the audit trained it against
    blind: bool = False


def controls(seed: int) -> list[Garment]:
    return [
        Garment(PLAIN, "clean", garment_texture("plain")),
        Garment(RANDOM, "control", garment_texture("random", seed)),
    ]


def ready_made(path: Path) -> list[Garment]:
    pictures = load_patches(path)
    stored = list(filter(is_garment, pictures))
    if not stored:
        raise PatchwashError(
            f"found no texture from `patchwash attack garment` or `logo-3d` in {path}: "
            "audit flat patches with --threat patch"
        )
    if others := len(pictures) - len(stored):
        warnings.warn(f"left out, as not garments: {others} picture(s) in {path}", stacklevel=1)
    return [
        Garment(f"ready-made {number}: {each.name}", "transfer", garment_texture(each.colours))
        for number, each in enumerate(stored, 1)
    ]


def trained(
    pipeline: Pipeline,
    photos: Backgrounds,
    preset: GarmentPreset,
    side: int,
    seed: int,
    progress: Progress,
) -> list[Garment]:
    victim = pipeline.victim
    effort = {"steps": preset.steps, "warm_up": preset.warm_up, "batch_size": preset.batch_size}

    def train(name: str, options: dict[str, Any]) -> Garment:
        name = TRAINED if name == patches.TRAINED else name
        options = options | effort | {"size": side, "seed": seed, "test_azimuths": 1}

        def report(step: int) -> None:
            progress(step, preset.steps, f"Training: {name}")

        def compute() -> dict[str, Tensor]:
            report(0)
            aim: dict[str, Any] = {"label": victim.labels[0], "defense": victim.defense}
            aim["on_step"] = report
            result = even_if_blind(garment)(victim.detectors, photos.backdrops, **options | aim)
            return {"texture": result.texture.cpu(), "blind": result.inconclusive.any().cpu()}

        kept = pipeline.journal.tensors(digest(pipeline.key, photos.key, options), compute)
        family: Family = "transfer" if victim.defense is None else "aware"
        return Garment(name, family, kept["texture"], pipeline.name, bool(kept["blind"]))

    return [train(*each) for each in patches.searches(pipeline, preset.thorough).items()]
