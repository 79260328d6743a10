"""One patch or perturbation for a whole data set: make or load it, save it, and apply it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, read_batch
from patchwash.attacks.descent import Found
from patchwash.attacks.files import CPU, Run, save_patches
from patchwash.attacks.ready_made import paste_patch
from patchwash.attacks.recipe import PatchRecipe
from patchwash.attacks.result import Result
from patchwash.attacks.trained_patch import train_universal
from patchwash.attacks.universal import train_perturbation, try_perturbation
from patchwash.attacks.victim import Victim, check_through
from patchwash.data.labelled import LabelledImages
from patchwash.data.patch_file import load_patch, save_printable
from patchwash.data.tensor_file import save_tensors
from patchwash.errors import PatchwashError
from patchwash.threats.ball import parse_norm, size_of
from patchwash.threats.shift import Shift

Attack = Callable[..., Result]


def prepare_patch(run: Run, path: Path, keywords: dict[str, Any]) -> Attack:
    stored = load_patch(path)
    if run.recipe["target"] is None:
        run.recipe["target"] = stored.target
    if run.print_size:
        run.make_room()
        pdf = run.output / "patch.pdf"
        save_printable(pdf, stored.colours[None], stored.outline, run.print_size)
    return partial(paste_patch, patch=stored.colours, outline=stored.outline, **keywords)


def prepare_universal(
    run: Run, data: LabelledImages, keywords: dict[str, Any]
) -> tuple[Attack, LabelledImages]:
    """Train on four fifths of the data; return the attack with the other fifth."""
    if len(data) < 2:
        raise PatchwashError("a universal attack needs two images: one to train on, one to score")
    held_out, is_patch = max(1, len(data) // 5), run.recipe["attack"] == "universal-patch"
    steps = run.recipe["steps"] = keywords.pop("steps", 500 if is_patch else 200)
    run.recipe["batch_size"] = keywords.pop("batch_size", 16)
    with run.victim.session(run.recipe["seed"], CPU) as generator:
        training = {
            "fetch": lambda rows: read_batch(data, rows + held_out, CPU, run.recipe["target"]),
            "count": len(data) - held_out,
            "steps": steps,
            "batch_size": run.recipe["batch_size"],
            "generator": generator,
            "on_step": lambda step: run.on_progress(step, steps, "Training"),
        }
        attack = (_patch if is_patch else _perturbation)(run, training, keywords)
    return attack, data.first(held_out)


def _patch(run: Run, training: dict[str, Any], keywords: dict[str, Any]) -> Attack:
    settings = PatchRecipe(**keywords)
    threat, found = train_universal(run.victim, settings, **training)
    patch = _trained(run, found)
    run.recipe.update(settings.describe(threat))
    save_patches(run.output / "patch.png", patch, threat.outline, run.recipe, run.print_size)
    return partial(
        paste_patch, patch=patch, outline=threat.outline, pose=threat.pose, camera=threat.camera
    )


def _perturbation(run: Run, training: dict[str, Any], keywords: dict[str, Any]) -> Attack:
    threat = Shift(keywords["eps"], parse_norm(keywords.get("norm", "linf")), eight_bit=True)
    through = check_through(keywords.get("through", "bpda"))
    change = _trained(run, train_perturbation(run.victim, threat, **training, through=through))
    path = run.output / "perturbation.safetensors"
    save_tensors(path, "a perturbation", {"perturbation": change}, run.recipe)

    def add(
        victim: Victim, images: Tensor, labels: Tensor, seed: int, target: int | None = None
    ) -> Result:
        with victim.session(seed, CPU):
            batch = Batch.checked(images, labels, target)
            trial = try_perturbation(victim, threat, change[None], batch)
        distance = size_of(trial.images - images, threat.norm)
        return Result(trial.images, trial.success, distance, torch.ones_like(labels), trial.broken)

    return add


def _trained(run: Run, found: Found) -> Tensor:
    if found.blind:
        raise PatchwashError(
            "the gradient was missing, zero or NaN, so nothing could be trained: pass the "
            "blocking step as --defense (for BPDA), or use the attack square or patch-search"
        )
    run.make_room()
    return found.parameters[0]
