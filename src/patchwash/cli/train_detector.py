"""`patchwash train detector`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options, training


def detector(
    data: Annotated[
        list[Path], typer.Option(help="Photos with COCO JSON or YOLO text. Repeat it for several.")
    ],
    output: training.Output,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", help="A class to find; by default all. Repeat it for several."),
    ] = None,
    steps: training.Steps = 2000,
    batch_size: training.Batch = 8,
    backbone: Annotated[
        str, typer.Option(help="The timm model to start from, or 'none' for a tiny random one.")
    ] = "timm/mobilenetv3_small_100.lamb_in1k",
    size: Annotated[int, typer.Option(min=64, help="The short side that the network sees.")] = 256,
    figure: Annotated[
        bool, typer.Option(help="Let the class 'person' learn the built-in 3D figure too.")
    ] = True,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a small YOLO-style detector: a fast target for attacks and audits."""
    with training.session(output, overwrite, device) as place:
        from patchwash.train.detector import train_detector

        with training.progress("Training", steps) as update:
            train_detector(
                data,
                output,
                classes=classes or (),
                steps=steps,
                batch_size=batch_size,
                backbone=training.unless_none(backbone),
                size=size,
                figure=figure,
                seed=seed,
                device=place,
                on_step=update,
            )
        print(output)
