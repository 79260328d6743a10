"""Attack a labelled data set a chunk at a time, and save what comes out."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import chunk_size, read_batch
from patchwash.attacks.oracle import Oracle
from patchwash.attacks.result import PatchResult, Result, even_if_blind
from patchwash.attacks.victim import Victim
from patchwash.data.atomic import atomic_path, write_atomically
from patchwash.data.labelled import LabelledImages
from patchwash.data.patch_file import save_patch, save_printable
from patchwash.images import round_to_8_bits, to_picture

FORMAT_VERSION = 1
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Run:
    victim: Victim
    output: Path
    recipe: dict[str, Any]  #: stored with the results; it has the "target" and the "seed"
    earlier: list[Path]  #: the files of a run that this one replaces
    print_size: float | None
    on_progress: Callable[[float, float, str], None]

    def make_room(self) -> None:
        """Called once there is something to write, so that a refused run loses nothing."""
        while self.earlier:
            self.earlier.pop().unlink()


def attack_files(
    attack: Callable[..., Result], run: Run, data: LabelledImages, keep_patches: bool
) -> list[dict[str, Any]]:
    """Write images/ with its labels.csv, each image's patch, and results.json; return its rows."""
    victim, output, recipe = run.victim, run.output, run.recipe
    aim = {} if recipe["target"] is None else {"target": recipe["target"]}
    size, oracle = chunk_size(data[0][0], 16), Oracle(victim)
    rows: list[dict[str, Any]] = []
    for first in range(0, len(data), size):
        batch = read_batch(data, range(len(data))[first : first + size], CPU, recipe["target"])
        seed = recipe["seed"] + first
        result = even_if_blind(attack)(victim, batch.images, batch.labels, seed=seed, **aim)
        run.make_room()
        saved = round_to_8_bits(result.images)
        with oracle.session(seed, CPU):
            before, after = oracle.classes(batch.images), oracle.classes(saved)
        success = oracle.won(after, batch) & result.distance.isfinite()
        for row in range(len(batch)):
            stem, distance = f"{first + row:05d}", float(result.distance[row])
            save_example(run, first + row, saved[row])
            if isinstance(result, PatchResult) and keep_patches:
                path = output / "patches" / f"{stem}.png"
                save_patches(path, result.patch[row], result.outline, recipe, run.print_size)
            rows.append(
                {
                    "file": f"{stem}.png",
                    "source": data.names[first + row],
                    "label": data.labels[first + row],
                    "clean_prediction": int(before[0, row]),
                    "prediction": int(after[0, row]),
                    "success": bool(success[row]),
                    "inconclusive": bool(result.inconclusive[row]),
                    "distance": distance if math.isfinite(distance) else None,
                    "queries": int(result.queries[row]),
                }
            )
        run.on_progress(len(rows), len(data), "Attacking")
    table = "file,label\n" + "".join(f"{row['file']},{row['label']}\n" for row in rows)
    write_atomically(output / "images" / "labels.csv", table.encode())
    save_results(run, {"images": rows})
    return rows


def save_example(run: Run, number: int, image: Tensor) -> None:
    with atomic_path(run.output / "images" / f"{number:05d}.png") as partial:
        to_picture(image).save(partial, "PNG", compress_level=1)


def save_results(run: Run, results: dict[str, Any]) -> dict[str, Any]:
    whole = {"format_version": FORMAT_VERSION, "recipe": run.recipe, **results}
    write_atomically(run.output / "results.json", json.dumps(whole, indent=1).encode())
    return whole


def start_for(oracle: Oracle, data: LabelledImages, target: int, seed: int) -> Tensor | None:
    """An image of the target class that the model takes for one."""
    with oracle.session(seed, CPU):
        images = (data[n][0][None] for n, label in enumerate(data.labels) if label == target)
        return next((image for image in images if (oracle.classes(image) == target).all()), None)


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
