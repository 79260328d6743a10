"""Attack a labelled data set a chunk at a time, and save what comes out."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from patchwash.attacks.batch import Batch, chunk_size, read_batch
from patchwash.attacks.oracle import Oracle
from patchwash.attacks.result import PatchResult, Result, even_if_blind
from patchwash.attacks.run import Run
from patchwash.data.atomic import write_atomically
from patchwash.data.digest import digest
from patchwash.data.labelled import LabelledImages
from patchwash.images import round_to_8_bits

Attack = Callable[..., Result]
Row = dict[str, Any]


def attack_files(attack: Attack, run: Run, data: LabelledImages, keep_patches: bool) -> list[Row]:
    """Write images/ with its labels.csv, each image's patch, and results.json; return its rows."""
    size, oracle = chunk_size(data[0][0], 16), Oracle(run.victim)

    def chunk(numbers: range) -> list[Row]:
        batch = read_batch(data, numbers, run.device, run.recipe["target"])
        names = [data.names[number] for number in numbers]
        key = digest(names, batch.images, batch.labels)

        def compute() -> dict[str, Any]:
            found = _attack_chunk(attack, run, oracle, batch, numbers[0], keep_patches)
            described = zip(numbers, names, found, strict=True)
            rows = [{"file": f"{n:05d}.png", "source": name} | row for n, name, row in described]
            return {"key": key, "rows": rows}

        def valid(kept: dict[str, Any]) -> bool:
            saved = (run.output / "images" / row["file"] for row in kept["rows"])
            return kept["key"] == key and all(path.exists() for path in saved)

        return run.journal.value(f"images-{numbers[0]}", compute, valid)["rows"]

    rows: list[Row] = []
    for first in range(0, len(data), size):
        rows += chunk(range(len(data))[first : first + size])
        run.on_progress(len(rows), len(data), "Attacking")
    for path in run.output.glob("*/[0-9]*"):  # the stopped run may have had more images
        if int(path.stem.partition("-")[0]) >= len(rows):
            path.unlink()
    table = "file,label\n" + "".join(f"{row['file']},{row['label']}\n" for row in rows)
    write_atomically(run.output / "images" / "labels.csv", table.encode())
    run.save_results({"images": rows})
    return rows


def _attack_chunk(
    attack: Attack, run: Run, oracle: Oracle, batch: Batch, first: int, keep_patches: bool
) -> list[Row]:
    seed, target = run.recipe["seed"] + first, run.recipe["target"]
    aim = {} if target is None else {"target": target}
    result = even_if_blind(attack)(run.victim, batch.images, batch.labels, seed=seed, **aim)
    saved = round_to_8_bits(result.images)
    with oracle.session(seed, run.device):
        before, after = oracle.classes(batch.images), oracle.classes(saved)
    for row, image in enumerate(saved.cpu()):
        run.save_image(first + row, image)
        if isinstance(result, PatchResult) and keep_patches:
            run.save_patches(f"patches/{first + row:05d}", result.patch[row], result.outline)
    columns = {
        "label": batch.labels.tolist(),
        "clean_prediction": before[0].tolist(),
        "prediction": after[0].tolist(),
        "success": (oracle.won(after, batch) & result.distance.isfinite()).tolist(),
        "inconclusive": result.inconclusive.tolist(),
        "distance": [each if math.isfinite(each) else None for each in result.distance.tolist()],
        "queries": result.queries.tolist(),
    }
    return [{name: each[row] for name, each in columns.items()} for row in range(len(batch))]


def start_for(run: Run, data: LabelledImages) -> Tensor | None:
    """An image of the target class that the model takes for one."""
    oracle, target = Oracle(run.victim), run.recipe["target"]
    rows = (number for number, label in enumerate(data.labels) if label == target)
    with oracle.session(run.recipe["seed"], run.device):
        images = (data[number][0][None].to(run.device) for number in rows)
        return next((image for image in images if (oracle.classes(image) == target).all()), None)
