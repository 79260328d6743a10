"""`patchwash train`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import (
    options,
    train_certified,
    train_cloth,
    train_detector,
    train_flag,
    train_models,
    train_vae,
)
from patchwash.cli.console import progress_bar
from patchwash.cli.training import Output, check_output

app = typer.Typer(
    no_args_is_help=True, help="Train models and cleaners. Repeat a stopped run to resume it."
)
app.command()(train_models.classifier)
app.command()(train_models.adversarial)
app.command()(train_models.masked)
app.command()(train_flag.flag)
app.command()(train_vae.vae)
app.command()(train_detector.detector)
app.command()(train_cloth.cloth)
app.command()(train_certified.ibp)
app.command()(train_certified.pixel_dp)
app.command("pixeldp", hidden=True)(train_certified.pixel_dp)
app.command("pixel_dp", hidden=True)(train_certified.pixel_dp)

_STEPS, _TUNING_STEPS = 52_000, 2000
_POOL, _TUNING_POOL = 3328, 416
_MODELS = (
    "timm/resnet18.tv_in1k",
    "timm/resnet18.a1_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
)

Photos = Annotated[
    list[Path], typer.Option(help="A folder of photos without patches. Repeat it for several.")
]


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


@app.command()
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
