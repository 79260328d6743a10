"""`patchwash train cloth`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options, training
from patchwash.cli.console import progress_bar
from patchwash.errors import check_choice

_STEPS = {"wgan": 5000, "vae": 2500}


def cloth(
    data: Annotated[
        list[Path],
        typer.Option(help="A folder of photos with cloth in the middle. Repeat it for several."),
    ],
    output: training.Output,
    kind: Annotated[str, typer.Option(help=f"How to train it: {' or '.join(_STEPS)}.")] = "wgan",
    steps: Annotated[
        int | None,
        typer.Option(min=1, help=f"By default {_STEPS['wgan']}, or {_STEPS['vae']} for a VAE."),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 24,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a generator of cloth, for natural-looking textures."""
    kind = kind.lower()
    check_choice("kind", kind, _STEPS)
    training.check_output(output, overwrite)
    from patchwash.train.cloth import train_cloth

    steps = steps or _STEPS[kind]
    with progress_bar("Training", steps) as update:
        train_cloth(
            data, output, kind=kind, steps=steps, batch_size=batch_size, seed=seed, on_step=update
        )
    print(output)
