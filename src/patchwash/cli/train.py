"""`patchwash train`."""

import typer

from patchwash.cli import (
    train_certified,
    train_cloth,
    train_detector,
    train_flag,
    train_inpainter,
    train_locator,
    train_models,
    train_vae,
)

app = typer.Typer(
    no_args_is_help=True,
    help="Train models and cleaners, alone or under torchrun. Repeat a stopped run to resume it.",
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
app.command()(train_inpainter.inpainter)
app.command()(train_locator.locator)
