"""`patchwash train cloth`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options, training
from patchwash.errors import check_choice

_STEPS = {"wgan": 5000, "vae": 2500}


def cloth(
    data: Annotated[
        list[Path],
        typer.Option(help="A folder of photos with cloth in the middle. Repeat it for several."),
    ],
    output: training.Output,
    method: Annotated[str, typer.Option(help=f"How to train it: {' or '.join(_STEPS)}.")] = "wgan",
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Batches to learn from; by default {_STEPS['wgan']}, or {_STEPS['vae']} "
            "for a VAE.",
        ),
    ] = None,
    batch_size: training.Batch = 24,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a generator of cloth, for natural-looking textures."""
    with training.session(output, overwrite, device) as place:
        from patchwash.train.cloth import train_cloth

        check_choice("method", method := method.lower(), _STEPS)
        steps = steps or _STEPS[method]
        with training.progress("Training", steps) as update:
            train_cloth(
                data,
                output,
                method=method,
                steps=steps,
                batch_size=batch_size,
                seed=seed,
                device=place,
                on_step=update,
            )
        print(output)
