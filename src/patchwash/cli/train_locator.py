"""`patchwash train locator`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options, training
from patchwash.errors import PatchwashError

_STEPS, _TUNING_STEPS = 52_000, 2000
_POOL, _TUNING_POOL = 3328, 416
_EVADERS = 8
_MODELS = (
    "timm/resnet18.tv_in1k",
    "timm/resnet18.a1_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
)


def locator(
    data: training.Photos,
    output: training.Output,
    fine_tune: Annotated[
        bool, typer.Option("--fine-tune", help="Start from the shipped weights, or --weights.")
    ] = False,
    weights: options.Weights = None,
    patches: Annotated[
        Path | None, typer.Option(help="Your own patches, to learn as well.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Batches to learn from; by default {_STEPS}, or {_TUNING_STEPS} to fine-tune.",
        ),
    ] = None,
    pool: Annotated[
        int | None,
        typer.Option(
            min=0, help=f"Patches to make; by default {_POOL}, or {_TUNING_POOL} to fine-tune."
        ),
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=0, help="Attacks on the locator itself, whose winners it learns.")
    ] = 0,
    evaders: Annotated[
        int | None,
        typer.Option(min=1, help=f"Patches that attack it at once; by default {_EVADERS}."),
    ] = None,
    batch_size: training.Batch = 20,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="The classifiers to attack. Repeat it for several; rounds take the first."
        ),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train the learned locator. It makes its own patches."""
    with training.session(output, overwrite, device) as place:
        from patchwash.clean.weights_file import SHIPPED
        from patchwash.train.locator import train_locator

        start = weights or (SHIPPED / "locator.safetensors" if fine_tune else None)
        if evaders and not rounds:
            raise PatchwashError("--evaders attack in rounds: pass --rounds too")
        with training.progress("Preparing") as update:
            info = train_locator(
                data,
                output,
                steps=steps or (_TUNING_STEPS if start else _STEPS),
                pool_size=(_TUNING_POOL if start else _POOL) if pool is None else pool,
                batch_size=batch_size,
                rounds=rounds,
                evaders=evaders or _EVADERS,
                models=model or _MODELS,
                own_patches=patches,
                start=start,
                seed=seed,
                device=place,
                on_progress=update,
            )
        print(f"{output}: false alarms on {info['alarms']} of {info['views']} held-out views")
