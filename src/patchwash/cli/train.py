"""`patchwash train`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options
from patchwash.cli.console import progress_bar

app = typer.Typer(
    no_args_is_help=True, help="Train weights on your photos. Repeat a stopped run to resume it."
)

Photos = Annotated[
    list[Path], typer.Option(help="A folder of photos without patches. Repeat it for several.")
]
Output = Annotated[Path, typer.Option("--output", "-o", help="The .safetensors file to write.")]


@app.command()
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
    options.check_output(output, overwrite)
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
