"""`patchwash train inpainter`."""

from typing import Annotated

import typer

from patchwash.cli import options
from patchwash.cli.console import progress_bar
from patchwash.cli.training import Output, Photos, check_output


def inpainter(
    data: Photos,
    output: Output,
    steps: Annotated[int, typer.Option(min=1)] = 6000,
    batch_size: Annotated[int, typer.Option(min=1)] = 8,
    features: Annotated[
        str, typer.Option(help="The timm model whose features the fill should keep, or 'none'.")
    ] = "resnet18.tv_in1k",
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Train the generator filler."""
    check_output(output, overwrite)
    from patchwash.train.inpainter import train_inpainter

    with progress_bar("Training", steps) as update:
        train_inpainter(
            data,
            output,
            steps=steps,
            batch_size=batch_size,
            features=None if features == "none" else features,
            seed=seed,
            on_step=update,
        )
    print(output)
