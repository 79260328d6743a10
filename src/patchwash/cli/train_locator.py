"""`patchwash train locator`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options
from patchwash.cli.console import progress_bar
from patchwash.cli.training import Output, Photos, check_output

_STEPS, _TUNING_STEPS = 52_000, 2000
_POOL, _TUNING_POOL = 3328, 416
_MODELS = (
    "timm/resnet18.tv_in1k",
    "timm/resnet18.a1_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
)


def locator(
    data: Photos,
    output: Output,
    fine_tune: Annotated[
        bool, typer.Option("--fine-tune", help="Start from the shipped weights, or --weights.")
    ] = False,
    weights: options.Weights = None,
    patches: Annotated[
        Path | None, typer.Option(help="Your own patches, to learn as well.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help=f"By default {_STEPS}, or {_TUNING_STEPS} to fine-tune."),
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
    model: Annotated[
        list[str] | None, typer.Option(help="The classifiers to make them against; repeatable.")
    ] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Train the learned locator. It makes its own patches."""
    check_output(output, overwrite)
    from patchwash.clean.weights_file import SHIPPED
    from patchwash.train.locator import train_locator

    start = weights or (SHIPPED / "locator.safetensors" if fine_tune else None)
    with progress_bar("Preparing") as update:
        info = train_locator(
            data,
            output,
            steps=steps or (_TUNING_STEPS if start else _STEPS),
            pool_size=(_TUNING_POOL if start else _POOL) if pool is None else pool,
            rounds=rounds,
            models=model or _MODELS,
            own_patches=patches,
            start=start,
            seed=seed,
            on_progress=update,
        )
    print(f"{output}: false alarms on {info['alarms']} of {info['views']} held-out views")
