"""The folder that an attack writes to."""

import re
from pathlib import Path

from patchwash.cli.options import check_writable
from patchwash.errors import PatchwashError

#: What the attacks in 3D write besides. Users name their own files so too.
IN_3D = ("texture.png", "texture-[0-9]*.png", "panels.pdf", "mesh.*", "mesh-[0-9]*.*")


def earlier_results(
    output: Path, inputs: list[Path], overwrite: bool, also: tuple[str, ...] = ()
) -> list[Path]:
    """The files of an earlier run, which this one replaces. No other file is ever touched."""
    check_writable(output)
    shared = ("patch*.png", "patch.pdf", "perturbation.safetensors")
    patterns = ("results.json", *shared, *also, "images/*", "patches/*")
    found = [path for pattern in patterns for path in output.glob(pattern)]
    ours = re.compile(
        r"results.json|patch-texture.png|labels.csv|perturbation.*|(patch|\d{5,})(-\d+)?.(png|pdf)"
        + r"|panels.pdf|texture(-\d+)?.png|mesh(-\d+)?.(obj|mtl)" * _made_in_3d(output)
    )
    taken = {path.resolve() for path in (*found, output, output / "images")}
    if taken & {path.resolve() for path in inputs} or not all(
        ours.fullmatch(p.name) for p in found
    ):
        raise PatchwashError(f"{output} holds inputs or other files of yours: choose a new folder")
    if found and not overwrite:
        raise PatchwashError(f"{output} holds earlier results: pass --overwrite to replace them")
    return found


def _made_in_3d(output: Path) -> bool:
    """Of all results, only those list their views."""
    results = output / "results.json"
    return results.is_file() and b'\n "views": [' in results.read_bytes()
