"""The folder that an attack writes to."""

import re
from pathlib import Path

from patchwash.errors import PatchwashError


def earlier_results(output: Path, inputs: list[Path], overwrite: bool) -> list[Path]:
    """The files of an earlier run, which this one replaces. No other file is ever touched."""
    shared = ("patch*.png", "patch.pdf", "perturbation.safetensors")
    patterns = ("results.json", *shared, "images/*", "patches/*")
    found = [path for pattern in patterns for path in output.glob(pattern)]
    ours = re.compile(
        r"results.json|patch-texture.png|labels.csv|perturbation.*|(patch|\d{5,})(-\d+)?.(png|pdf)"
    )
    taken = {path.resolve() for path in (*found, output, output / "images")}
    if taken & {path.resolve() for path in inputs} or not all(
        ours.fullmatch(p.name) for p in found
    ):
        raise PatchwashError(f"{output} holds inputs or other files of yours: choose a new folder")
    if found and not overwrite:
        raise PatchwashError(f"{output} holds earlier results: pass --overwrite to replace them")
    return found
