"""`patchwash train inpainter`."""

from typing import Annotated

import typer

from patchwash.cli import options, training


def inpainter(
    data: training.Photos,
    output: training.Output,
    steps: training.Steps = 6000,
    batch_size: training.Batch = 8,
    features: Annotated[
        str, typer.Option(help="The timm model whose features the fill should keep, or 'none'.")
    ] = "timm/resnet18.tv_in1k",
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train the generator filler."""
    with training.session(output, overwrite, device) as place:
        from patchwash.train.inpainter import train_inpainter

        with training.progress("Training", steps) as update:
            train_inpainter(
                data,
                output,
                steps=steps,
                batch_size=batch_size,
                features=training.unless_none(features),
                seed=seed,
                device=place,
                on_step=update,
            )
        print(output)
