"""Options that the methods of `patchwash attack` share, so that they agree."""

from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.clean.choices import METHODS
from patchwash.cli.options import MODEL_HELP, parse_eps
from patchwash.errors import PatchwashError

Classifiers = Annotated[list[str], typer.Option(help=f"{MODEL_HELP} Repeat for an ensemble.")]
Detectors = Annotated[
    list[str],
    typer.Option(
        help="A detector: a Hugging Face name, torchvision/NAME, file.py:attribute, or a "
        "file.safetensors from `patchwash train detector`. Repeat for an ensemble."
    ),
]
Output = Annotated[
    Path,
    typer.Option("--output", "-o", help="A new folder. Repeat a stopped run to resume it there."),
]
Label = Annotated[str, typer.Option("--class", help="The class to hide, by name or index.")]
Backgrounds = Annotated[
    Path | None, typer.Option(help="Background photos; by default drawn clutter.")
]
Defense = Annotated[
    str | None, typer.Option(help=f"Attack through {', '.join(METHODS)} or module:attribute.")
]
Through = Annotated[
    str | None, typer.Option(help="How gradients pass the defence: bpda, gradient or bypass.")
]
Stealth = Annotated[float | None, typer.Option(help="The weight of hiding from the defence.")]
StepSize = Annotated[
    float | None,
    typer.Option(parser=parse_eps, metavar="X", help="The first step, as in 0.03 or 1/255."),
]
TvWeight = Annotated[float | None, typer.Option(help="The weight of smoothness.")]
PrintWeight = Annotated[float | None, typer.Option(help="The weight of printable colours.")]
Palette = Annotated[
    str | None, typer.Option(help="Your printer's colours, as in '#1a1a1a,#d43d2a'.")
]
PrintSize = Annotated[
    float | None, typer.Option(min=1, max=5000, help="Also write a PDF, this many mm long.")
]


def check_something_to_pass(given: dict[str, Any], defense: object) -> None:
    if "through" in given and defense is None:
        raise PatchwashError("--through needs a --defense to pass through")
