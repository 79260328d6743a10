"""`patchwash train vae`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchwash.cli import options, training

if TYPE_CHECKING:
    from torch import nn

_BATCH_SIZE = 256
_LEAST_BATCHES = 32  # an epoch, so that little data still gets enough steps


def vae(
    data: options.Data,
    output: training.Output,
    per_class: Annotated[
        bool, typer.Option("--per-class", help="One VAE for each class: a classifier, for --model.")
    ] = False,
    latent: Annotated[
        int | None, typer.Option(min=1, help="Its dimensions; by default 16, or 8 per class.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the data.")] = 15,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"{training.BATCH_HELP} By default {_BATCH_SIZE}, or less for few images."
        ),
    ] = None,
    learning_rate: Annotated[float, typer.Option(min=0, help="At its peak.")] = 0.01,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a VAE on small images: for audit --vae, or to classify by reconstruction."""
    with training.session(output, overwrite, device) as place:
        from patchwash.models.fit import load_training_data
        from patchwash.train.elbo import elbo_loss

        model = _untrained(data, per_class, latent, seed).to(place)
        images = load_training_data(model, data).first(limit)
        training.run(
            model,
            images,
            elbo_loss,
            output,
            epochs=epochs,
            batch_size=batch_size or min(_BATCH_SIZE, 1 + len(images) // _LEAST_BATCHES),
            learning_rate=learning_rate,
            seed=seed,
        )


def _untrained(data: Path, per_class: bool, latent: int | None, seed: int) -> "nn.Module":
    import torch

    from patchwash.data.labelled import describe_listing, list_labelled
    from patchwash.models.isolation import isolated
    from patchwash.models.model_file import new_classifier
    from patchwash.models.nets.vae import Vae

    settings = {"latent": latent} if latent else {}
    if per_class:
        return new_classifier(data, "per-class-vae", seed=seed, **settings)
    preprocess = describe_listing(list_labelled(data, training=True))[0]
    with isolated("cannot build the VAE"):
        torch.default_generator.manual_seed(seed)
        return Vae((preprocess.channels, *preprocess.size), **settings)
