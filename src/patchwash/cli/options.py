"""Options that several commands share, so that they agree."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.clean.choices import FILLERS, METHODS
from patchwash.errors import PatchwashError


def _seed(seed: int) -> int:
    if seed >= 2**63:  # PyTorch takes 64 bits, and commands count on from the seed
        raise typer.BadParameter("it must be under 2^63")
    return seed


Method = Annotated[str, typer.Option(help=f"How to find patches: {', '.join(METHODS)}.")]
Filler = Annotated[
    str | None,
    typer.Option(
        help=f"How to paint over them: {', '.join(FILLERS)}. Each method has its default."
    ),
]
Block = Annotated[
    int | None, typer.Option(help="TVR's block in pixels; by default 1/8 of the short side.")
]
Sensitivity = Annotated[
    float | None,
    typer.Option(help="From 0 (fewest false alarms) to 1 (fewest misses); by default 0.5."),
]
Weights = Annotated[
    Path | None, typer.Option(help="The learned locator's weights, from `train locator`.")
]
FillerWeights = Annotated[
    Path | None, typer.Option(help="The generator's weights, from `train inpainter`.")
]
Device = Annotated[
    str,
    typer.Option(help="Where to compute: cpu, cuda, cuda:1, or auto for a GPU if there is one."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.")]
Seed = Annotated[int, typer.Option(min=0, callback=_seed, help="Fixes every random choice.")]
MODEL_HELP = (
    "timm/NAME, torchvision/NAME, a Hugging Face name, module:attribute, "
    "file.py:attribute, file.onnx, or a file.safetensors from `patchwash train`."
)
Model = Annotated[str, typer.Option(help=MODEL_HELP)]
Target = Annotated[str | None, typer.Option(help="The class to aim at, by index or name.")]
DATA_HELP = "Class folders, a folder with labels.csv, or MNIST-style IDX files."
Data = Annotated[Path, typer.Option(help=DATA_HELP)]
Limit = Annotated[int | None, typer.Option(min=1, help="Use at most this many images.")]
PATCH_SIZE_HELP = "The patch's side, in pixels of the model's input."
PatchSize = Annotated[int, typer.Option(min=1, help=PATCH_SIZE_HELP)]


def parse_eps(text: str) -> float:
    """A budget, written as 0.1 or as 8/255."""
    top, slash, bottom = str(text).partition("/")
    try:
        value = float(top) / float(bottom if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise typer.BadParameter(f"{text!r} is not a number from 0 up, such as 0.1 or 8/255")
    return value


def parse_size(option: str, text: str) -> int | tuple[int, int]:
    """One number of pixels, or the height and width of WIDTHxHEIGHT."""
    longest, sides = 8192, re.fullmatch(r"\s*(\d+)\s*(?:[x\u00d7*,]\s*(\d+)\s*)?", text, re.I)
    if not sides or not all(1 <= int(side) <= longest for side in sides.groups("1")):
        raise PatchwashError(f"{option} must be like 640 or 640x480, up to {longest}: {text!r}")
    return (int(sides[2]), int(sides[1])) if sides[2] else int(sides[1])


def eps_option(help: str = "") -> Any:
    return typer.Option(
        parser=parse_eps, metavar="X", help=f"The budget, as in 0.1 or 8/255. {help}".strip()
    )


UsualEps = Annotated[
    float | None,
    eps_option("In L-infinity, by default 4/255; under 64 px, 8/255 in colour and 0.1 in grey."),
]


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse before the work starts, not after it."""
    if path.is_dir():
        raise PatchwashError(f"{path} is a folder: name a file")
    if path.exists() and not overwrite:
        raise PatchwashError(f"{path} exists: pass --overwrite to replace it")
    check_writable(path.parent)


def check_writable(folder: Path) -> None:
    """Whether files can be written there, once its missing parts are made."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise PatchwashError(f"cannot write into {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PatchwashError(f"cannot write into {folder}: {nearest} is read-only")


def class_index(target: str | None, class_names: list[str] | None) -> int | None:
    from patchwash.data.class_labels import find_class

    return None if target is None else find_class(target, class_names)
