"""`patchwash train flag`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options, training


def flag(
    model: options.Model,
    data: Annotated[
        Path,
        typer.Option(
            help=f"Images that the model was not trained on. {options.DATA_HELP} Of IDX files, "
            "the training split fits the flag, and the end of the test split calibrates it."
        ),
    ],
    output: training.Output,
    method: Annotated[
        str, typer.Option(help="subnetwork, density, uncertainty, combined, pca or blur.")
    ] = "subnetwork",
    false_alarms: Annotated[
        float, typer.Option(help="The share of clean images that it may flag.")
    ] = 0.05,
    eps: Annotated[
        float | None, options.eps_option("Of the attacks that subnetwork and combined learn from.")
    ] = None,
    norm: Annotated[str | None, typer.Option(help="Of --eps: linf (the default) or l2.")] = None,
    layer: Annotated[
        str | None, typer.Option(help="The layer that a subnetwork reads; by default an early one.")
    ] = None,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Train a subnetwork against an attack aimed at it.")
    ] = False,
    sigma: Annotated[
        float | None,
        typer.Option(help="Fix that attack's weight on the flag, from 0 to 1. Implies --dynamic."),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Passes over the data, for a subnetwork.")
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a flag for adversarial inputs to a model, which stays as it is."""
    with training.session(output, overwrite, device) as place:
        from patchwash.models.load import load_classifier
        from patchwash.train.ahead import workers_for
        from patchwash.train.flags import fit_flag

        classifier = load_classifier(model).to(place)
        with training.progress("Preparing") as update:
            fit_flag(
                method,
                classifier,
                data,
                false_alarms=false_alarms,
                eps=eps,
                norm=norm,
                layer=layer,
                dynamic=dynamic,
                sigma=sigma,
                epochs=epochs,
                seed=seed,
                workers=workers_for(place),
                output=output,
                on_progress=update,
            )
        print(output)
