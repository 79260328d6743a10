"""Attack a labelled data set a chunk at a time, and save what comes out."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import read_batch
from patchwash.attacks.recipe import PatchRecipe
from patchwash.attacks.result import GradientError, PatchResult, Result
from patchwash.attacks.trained_patch import train_universal
from patchwash.attacks.victim import Victim, judge_logits
from patchwash.data.atomic import atomic_path, write_atomically
from patchwash.data.labelled import LabelledImages
from patchwash.data.patch_file import save_patch, save_printable
from patchwash.errors import PatchwashError
from patchwash.images import round_to_8_bits, to_picture
from patchwash.threats.patches import Patches

FORMAT_VERSION = 1
_CHUNK = 16
_CPU = torch.device("cpu")
Progress = Callable[[float, float, str], None]


def attack_files(
    attack: Callable[..., Result],
    victim: Victim,
    data: LabelledImages,
    output: Path,
    recipe: dict[str, Any],
    on_progress: Progress,
    print_size: float | None = None,
    keep_patches: bool = True,
) -> list[dict[str, Any]]:
    """Write images/ with its labels.csv, each image's patch, and results.json; return its rows."""
    rows: list[dict[str, Any]] = []
    for first in range(0, len(data), _CHUNK):
        batch = read_batch(data, range(len(data))[first : first + _CHUNK], _CPU, recipe["target"])
        seed = recipe["seed"] + first
        try:
            result = attack(victim, batch.images, batch.labels, target=recipe["target"], seed=seed)
        except GradientError as error:
            result = error.result
        saved = round_to_8_bits(result.images)
        with victim.session(seed, _CPU):
            before, logits = victim.logits(batch.images)[0].argmax(1), victim.logits(saved)
        after, success = logits[0].argmax(1), judge_logits(logits, saved, batch)[1]
        for row in range(len(batch)):
            stem = f"{first + row:05d}"
            with atomic_path(output / "images" / f"{stem}.png") as partial:
                to_picture(saved[row]).save(partial, "PNG", compress_level=1)
            if isinstance(result, PatchResult) and keep_patches:
                path = output / "patches" / f"{stem}.png"
                save_patches(path, result.patch[row], result.outline, recipe, print_size)
            rows.append(
                {
                    "file": f"{stem}.png",
                    "source": data.names[first + row],
                    "label": data.labels[first + row],
                    "clean_prediction": int(before[row]),
                    "prediction": int(after[row]),
                    "success": bool(success[row]),
                    "inconclusive": bool(result.inconclusive[row]),
                    "distance": float(result.distance[row]),
                    "queries": int(result.queries[row]),
                }
            )
        on_progress(len(rows), len(data), "Attacking")
    table = "file,label\n" + "".join(f"{row['file']},{row['label']}\n" for row in rows)
    write_atomically(output / "images" / "labels.csv", table.encode())
    results = {"format_version": FORMAT_VERSION, "recipe": recipe, "images": rows}
    write_atomically(output / "results.json", json.dumps(results, indent=1).encode())
    return rows


def train_on_most(
    victim: Victim,
    data: LabelledImages,
    recipe: PatchRecipe,
    *,
    target: int | None,
    steps: int,
    batch_size: int,
    seed: int,
    on_progress: Progress,
) -> tuple[Patches, Tensor, LabelledImages]:
    """Train a universal patch on four fifths of the data; return it with the other fifth."""
    if len(data) < 2:
        raise PatchwashError("a universal patch needs two images: one to train on, one to score")
    held_out = max(1, len(data) // 5)
    with victim.session(seed, _CPU) as generator:
        threat, found = train_universal(
            victim,
            recipe,
            lambda rows: read_batch(data, rows + held_out, _CPU, target),
            len(data) - held_out,
            steps,
            batch_size,
            generator,
            lambda step: on_progress(step, steps, "Training"),
        )
    if found.blind:
        raise PatchwashError(
            "the gradient was missing, zero or NaN, so no patch could be trained: "
            "pass the blocking step as --defense (for BPDA), or use the attack patch-search"
        )
    return threat, found.parameters[0], data.first(held_out)


def save_patches(
    path: Path, patch: Tensor, outline: Tensor, recipe: dict[str, Any], print_size: float | None
) -> None:
    """One PNG for each of several patches, and one PDF for all of them."""
    patches = patch.reshape(-1, *patch.shape[-3:])
    for number, colours in enumerate(patches, 1):
        name = path if len(patches) == 1 else path.with_stem(f"{path.stem}-{number}")
        save_patch(name, colours, outline, recipe)
    if print_size:
        save_printable(path.with_suffix(".pdf"), patches, outline, print_size)
