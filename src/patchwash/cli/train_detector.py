"""`patchwash train detector`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options
from patchwash.cli.console import progress_bar
from patchwash.cli.training import Output, check_output


def detector(
    data: Annotated[
        list[Path], typer.Option(help="Photos with COCO JSON or YOLO text. Repeat it for several.")
    ],
    output: Output,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", help="A class to find; repeatable. By default, all named ones."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1)] = 2000,
    backbone: Annotated[
        str, typer.Option(help="The timm model to start from, or 'none' for a tiny random one.")
    ] = "timm/mobilenetv3_small_100.lamb_in1k",
    size: Annotated[int, typer.Option(min=64, help="The short side that the network sees.")] = 256,
    figure: Annotated[
        bool, typer.Option(help="Let the class 'person' learn the built-in 3D figure too.")
    ] = True,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a small YOLO-style detector: a fast target for attacks and audits."""
    check_output(output, overwrite)
    from patchwash.train.detector import train_detector

    with progress_bar("Training", steps) as update:
        train_detector(
            data,
            output,
            classes=classes or (),
            steps=steps,
            backbone=None if backbone.lower() == "none" else backbone,
            size=size,
            figure=figure,
            seed=seed,
            on_step=update,
        )
    print(output)
