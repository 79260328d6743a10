"""`patchwash train ibp` and `pixel-dp`."""

from typing import Annotated

import typer

from patchwash.cli import options, training
from patchwash.cli.console import print_note
from patchwash.cli.train_models import Epochs, usual_epochs

_NOISY_EPOCHS = 8


def ibp(
    data: options.Data,
    output: training.Output,
    model: training.Start = training.NET,
    eps: options.UsualEps = None,
    kappa: Annotated[
        float, typer.Option(help="The plain loss's final share, which buys clean accuracy.")
    ] = 0.0,
    lipschitz: training.Lipschitz = 0.0,
    epochs: Epochs = None,
    batch_size: training.BatchSize = None,
    learning_rate: training.LearningRate = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train on interval bounds, so that `certify ibp` can prove the result."""
    with training.session(output, overwrite, device) as place:
        from patchwash.threats.ball import chosen_eps
        from patchwash.train.bound_losses import IbpLoss

        net, images = training.prepare(model, data, limit, seed, place)
        loss = IbpLoss(chosen_eps(eps, "linf", images[0][0].shape), kappa)
        print_note(f"training on {len(images)} images with {loss}")
        training.run(
            net,
            images,
            loss,
            output,
            lipschitz=lipschitz,
            epochs=epochs or usual_epochs(model),
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
        )


def pixel_dp(
    data: options.Data,
    output: training.Output,
    model: training.Start = training.NET,
    std: Annotated[
        float, typer.Option(help="The noise's standard deviation. More certifies further.")
    ] = 0.25,
    noise: Annotated[str, typer.Option(help="gaussian, for L2, or laplace, for L1.")] = "gaussian",
    first_layer: Annotated[
        str | None,
        typer.Option(
            metavar="normalise|parseval",
            help="Put the noise after the first layer, and hold its sensitivity to 1 this way.",
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"Passes over the data; by default {_NOISY_EPOCHS}, or fewer to fine-tune."
        ),
    ] = None,
    batch_size: training.BatchSize = None,
    learning_rate: training.LearningRate = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train with a noise layer, so that `certify pixel-dp` can prove the result."""
    with training.session(output, overwrite, device) as place:
        from patchwash.models.nets.pixel_dp import PixelDP
        from patchwash.train.losses import cross_entropy

        net, images = training.prepare(model, data, limit, seed, place)
        training.run(
            PixelDP(net, std, noise, first_layer=first_layer, shape=images[0][0].shape),
            images,
            cross_entropy,
            output,
            epochs=epochs or min(_NOISY_EPOCHS, usual_epochs(model)),
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
        )
