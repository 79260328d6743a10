"""`patchwash train classifier`, `adversarial` and `masked`."""

import warnings
from typing import TYPE_CHECKING, Annotated

import typer

from patchwash.cli import options, training
from patchwash.cli.console import print_note
from patchwash.errors import PatchwashError, check_choice

if TYPE_CHECKING:
    from torch import nn

    from patchwash.data.labelled import LabelledImages
    from patchwash.train.loop import Loss

_EPOCHS, _FEW_EPOCHS = 15, 3
_STEPS, _PATCH_SIZE = 5, 32
_CHECKED_IMAGES = 64
_METHODS = {
    "pgd": ("eps", "norm", "steps"),
    "fgsm": ("eps", "norm"),
    "patch": ("patch-size", "steps"),
}

Epochs = Annotated[
    int | None,
    typer.Option(
        min=1,
        help=f"Passes over the data; by default {_EPOCHS}, or {_FEW_EPOCHS} to fine-tune or "
        "with FGSM.",
    ),
]


def classifier(
    data: options.Data,
    output: training.Output,
    model: training.Start = training.NET,
    lipschitz: training.Lipschitz = 0.0,
    epochs: Epochs = None,
    batch_size: training.BatchSize = None,
    learning_rate: training.LearningRate = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a plain classifier, with no defence."""
    with training.session(output, overwrite, device) as place:
        from patchwash.train.losses import cross_entropy

        training.run(
            *training.prepare(model, data, limit, seed, place),
            cross_entropy,
            output,
            lipschitz=lipschitz,
            epochs=epochs or usual_epochs(model),
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
        )


def adversarial(
    data: options.Data,
    output: training.Output,
    model: training.Start = training.NET,
    method: Annotated[str, typer.Option(help=f"The attack: {', '.join(_METHODS)}.")] = "pgd",
    eps: options.UsualEps = None,
    norm: Annotated[str | None, typer.Option(help="Of --eps: linf (the default) or l2.")] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help=f"Attack steps at the end; by default {_STEPS}.")
    ] = None,
    patch_size: Annotated[
        int | None, typer.Option(min=1, help=f"{options.PATCH_SIZE_HELP} By default {_PATCH_SIZE}.")
    ] = None,
    lipschitz: training.Lipschitz = 0.0,
    epochs: Epochs = None,
    batch_size: training.BatchSize = None,
    learning_rate: training.LearningRate = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Harden a classifier by training it on attacked images."""
    with training.session(output, overwrite, device) as place:
        from patchwash.threats.ball import chosen_eps, parse_norm
        from patchwash.train.losses import PatchLoss, PgdLoss

        check_choice("method", method := method.lower(), _METHODS)
        given = {"eps": eps, "norm": norm, "steps": steps, "patch-size": patch_size}
        for option, value in given.items():
            if value is not None and option not in _METHODS[method]:
                raise PatchwashError(f"--{option} does not apply to --method {method}")
        norm = parse_norm(norm or "linf")
        net, images = training.prepare(model, data, limit, seed, place)
        eps = chosen_eps(eps, norm, images[0][0].shape)
        steps = 1 if method == "fgsm" else steps or _STEPS
        loss: Loss = (
            PatchLoss(patch_size or _PATCH_SIZE, steps)
            if method == "patch"
            else PgdLoss(eps, steps, norm)
        )
        print_note(f"training on {len(images)} images with {loss}")
        training.run(
            net,
            images,
            loss,
            output,
            lipschitz=lipschitz,
            epochs=epochs or (_FEW_EPOCHS if method == "fgsm" else usual_epochs(model)),
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
        )
        if method != "patch" and steps == 1:
            _warn_if_collapsed(net, images, eps, norm)


def masked(
    data: options.Data,
    output: training.Output,
    model: training.Start = training.NET,
    patch_size: options.PatchSize = _PATCH_SIZE,
    masks_per_side: Annotated[
        int, typer.Option(min=1, help="Masks along each side, as it will be certified.")
    ] = 6,
    lipschitz: training.Lipschitz = 0.0,
    epochs: Epochs = None,
    batch_size: training.BatchSize = None,
    learning_rate: training.LearningRate = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train on masked images, so that PatchCleanser certifies more."""
    with training.session(output, overwrite, device) as place:
        from patchwash.train.losses import MaskedLoss

        training.run(
            *training.prepare(model, data, limit, seed, place),
            MaskedLoss(patch_size, masks_per_side),
            output,
            lipschitz=lipschitz,
            epochs=epochs or usual_epochs(model),
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
        )


def usual_epochs(model: str) -> int:
    return _EPOCHS if training.is_new(model) else _FEW_EPOCHS


def _warn_if_collapsed(model: "nn.Module", data: "LabelledImages", eps: float, norm: str) -> None:
    """A model can learn to beat one step and nothing else: "catastrophic overfitting"."""
    from patchwash.attacks import apgd, fgsm
    from patchwash.attacks.batch import read_batch
    from patchwash.models.hardware import device_of

    sample = data.first(_CHECKED_IMAGES)
    batch = read_batch(sample, range(len(sample)), device_of(model))
    arguments = model, batch.images, batch.labels
    one = int((~fgsm(*arguments, eps=eps, norm=norm).success).sum())
    many = int((~apgd(*arguments, eps=eps, norm=norm, steps=10).success).sum())
    if one - many > len(sample) / 4:
        warnings.warn(
            f"the model learnt to beat only one step: of {len(sample)} training images, {one} "
            f"survive FGSM but {many} survive APGD. Train with --method pgd, or for fewer epochs",
            stacklevel=2,
        )
