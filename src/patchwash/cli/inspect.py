"""`patchwash inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.cli import options
from patchwash.cli.console import printable
from patchwash.data.atomic import atomic_path
from patchwash.errors import PatchwashError, check_choice


def inspect(
    image: Annotated[Path, typer.Argument(help="One picture; of several frames, the first.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The picture to draw.")],
    method: options.Method = DEFAULT_METHOD,
    filler: options.Filler = None,
    sensitivity: options.Sensitivity = None,
    weights: options.Weights = None,
    block: options.Block = None,
    filler_weights: options.FillerWeights = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Draw why a region was masked: input, TV surface, score, mask and result."""
    ending = output.suffix.lower()
    check_choice("ending", ending, (".png", ".jpg", ".jpeg", ".pdf", ".svg"))
    if output.exists() and image.exists() and output.samefile(image):
        raise PatchwashError(f"{output} is the input: choose another name")
    options.check_output(output, overwrite)
    from patchwash.audit.explain import explain
    from patchwash.clean.cleaner import Cleaner
    from patchwash.data.pictures import read_rgb
    from patchwash.models.hardware import pick_device

    cleaner = Cleaner(
        method,
        filler=filler,
        sensitivity=sensitivity,
        weights=weights,
        block=block,
        filler_weights=filler_weights,
    ).to(pick_device(device))
    figure, finding = explain(cleaner, read_rgb(image))
    with atomic_path(output) as partial:
        figure.savefig(partial, format=ending[1:], dpi=110)
    found = f"{len(finding.regions)} region(s), {finding.share:.1%} of the image"
    print(printable(f"{found}: see {output}"))
