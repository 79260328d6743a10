"""One patch or perturbation for a whole data set: make or load it, save it, and apply it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, read_batch
from patchwash.attacks.files import Attack
from patchwash.attacks.ready_made import paste_patch
from patchwash.attacks.recipe import PatchRecipe
from patchwash.attacks.result import Result, check_trained
from patchwash.attacks.run import Run
from patchwash.attacks.trained_patch import train_universal
from patchwash.attacks.universal import train_perturbation, try_perturbation
from patchwash.attacks.victim import Victim, check_through
from patchwash.data.labelled import LabelledImages
from patchwash.data.patch_file import load_patch
from patchwash.data.tensor_file import save_tensors
from patchwash.errors import PatchwashError
from patchwash.threats.ball import parse_norm, size_of
from patchwash.threats.shift import Shift


def prepare_patch(run: Run, path: Path, keywords: dict[str, Any]) -> Attack:
    stored = load_patch(path)
    if run.recipe["target"] is None:
        run.recipe["target"] = stored.target
    run.save_print("patch", stored.colours[None], stored.outline)
    return partial(paste_patch, patch=stored.colours, outline=stored.outline, **keywords)


def prepare_universal(
    run: Run, data: LabelledImages, keywords: dict[str, Any]
) -> tuple[Attack, LabelledImages]:
    """Train on four fifths of the data; return the attack with the other fifth."""
    if len(data) < 2:
        raise PatchwashError("a universal attack needs two images: one to train on, one to score")
    held_out, is_patch = max(1, len(data) // 5), run.recipe["attack"] == "universal-patch"
    steps = run.recipe["steps"] = keywords.pop("steps", 500 if is_patch else 200)
    run.recipe["batch_size"], target = keywords.pop("batch_size", 16), run.recipe["target"]
    # Removing a damaged picture makes it another run, so it must be found before the training.
    checked = len(data) if len(data) <= steps * run.recipe["batch_size"] else held_out
    for number in range(checked):
        run.on_progress(number, checked, "Reading")
        data[number]
    with (
        run.victim.session(run.recipe["seed"], run.device) as generator,
        run.training(steps) as on_step,
    ):
        training = {
            "fetch": lambda rows: read_batch(data, rows + held_out, run.device, target),
            "count": len(data) - held_out,
            "steps": steps,
            "batch_size": run.recipe["batch_size"],
            "generator": generator,
            "on_step": on_step,
        }
        attack = (_patch if is_patch else _perturbation)(run, training, keywords)
    return attack, data.first(held_out)


def _patch(run: Run, training: dict[str, Any], keywords: dict[str, Any]) -> Attack:
    settings = PatchRecipe(**keywords)
    threat, found = train_universal(run.victim, settings, **training)
    check_trained(bool(found.blind), Result.REMEDY)
    patch = found.parameters[0]
    run.recipe.update(settings.describe(threat))
    run.save_patches("patch", patch, threat.outline)
    return partial(
        paste_patch, patch=patch, outline=threat.outline, pose=threat.pose, camera=threat.camera
    )


def _perturbation(run: Run, training: dict[str, Any], keywords: dict[str, Any]) -> Attack:
    threat = Shift(keywords["eps"], parse_norm(keywords.get("norm", "linf")), eight_bit=True)
    through = check_through(keywords.get("through", "bpda"))
    found = train_perturbation(run.victim, threat, **training, through=through)
    check_trained(bool(found.blind), Result.REMEDY)
    change, path = found.parameters[0], run.output / "perturbation.safetensors"
    save_tensors(path, "a perturbation", {"perturbation": change}, run.recipe)

    def add(
        victim: Victim, images: Tensor, labels: Tensor, seed: int, target: int | None = None
    ) -> Result:
        with victim.session(seed, run.device):
            batch = Batch.checked(images, labels, target)
            trial = try_perturbation(victim, threat, change[None], batch)
        distance = size_of(trial.images - images, threat.norm)
        return Result(trial.images, trial.success, distance, torch.ones_like(labels), trial.broken)

    return add
