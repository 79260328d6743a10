"""What the `train` commands share."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.console import progress_bar
from patchwash.errors import PatchwashError, check_choice
from patchwash.spelling import usual_spelling

if TYPE_CHECKING:
    import torch
    from torch import nn

    from patchwash.data.labelled import LabelledImages
    from patchwash.models.classifier import Classifier
    from patchwash.train.loop import Loss

NET = "small-cnn"

Output = Annotated[Path, typer.Option("--output", "-o", help="The .safetensors file to write.")]
Photos = Annotated[
    list[Path], typer.Option(help="A folder of photos without patches. Repeat it for several.")
]
Start = Annotated[
    str,
    typer.Option(
        "--model",
        help=f"small-cnn or small-mlp, trained from scratch; or to fine-tune, {options.MODEL_HELP}",
    ),
]
Steps = Annotated[int, typer.Option(min=1, help="Batches to learn from.")]
BATCH_HELP = "Images in each step, of all processes together."
Batch = Annotated[int, typer.Option(min=1, help=BATCH_HELP)]
BatchSize = Annotated[
    int | None,
    typer.Option(min=1, help=f"{BATCH_HELP} By default 128, or 16 above 64 px."),
]
LearningRate = Annotated[
    float | None,
    typer.Option(min=0, help="At its peak; by default 0.01 for the small nets, or else 0.0003."),
]
Lipschitz = Annotated[
    float,
    typer.Option(min=0, metavar="WEIGHT", help="Also lower the model's Lipschitz bound; try 0.05."),
]


def check_output(output: Path, overwrite: bool) -> None:
    check_choice("ending", output.suffix.lower(), (".safetensors",))
    options.check_output(output, overwrite)


@contextmanager
def session(output: Path, overwrite: bool, device: str) -> "Iterator[torch.device]":
    """A command's whole body. Under torchrun it joins the team, of which only the leader prints."""
    from patchwash.models.hardware import pick_device
    from patchwash.train import team

    with team.joined():
        if team.rank():  # for good, since the leader also reports this process's error
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
        team.by_leader(lambda: check_output(output, overwrite))
        if ":" in device and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
            raise PatchwashError(f"processes cannot share {device}: with cuda, each takes its own")
        yield pick_device(device)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """A progress bar around the training, in which any error becomes one line."""
    from patchwash.models.isolation import isolated

    with progress_bar(label, total) as update, isolated("training failed"):
        yield update


def unless_none(name: str) -> str | None:
    return None if name.lower() == "none" else name


def is_new(model: str) -> bool:
    from patchwash.models.model_file import NETS

    return usual_spelling(model) in NETS


def prepare(
    model: str, data: Path, limit: int | None, seed: int, device: "torch.device"
) -> "tuple[Classifier, LabelledImages]":
    """The model to start from, and the training data as that model takes it."""
    from patchwash.models.fit import load_training_data
    from patchwash.models.load import load_classifier
    from patchwash.models.model_file import new_classifier

    start = new_classifier(data, model, seed=seed) if is_new(model) else load_classifier(model)
    return start.to(device), load_training_data(start, data).first(limit)


def run(
    model: "nn.Module",
    images: "LabelledImages",
    loss: "Loss",
    output: Path,
    lipschitz: float = 0.0,
    **settings: Any,
) -> None:
    """`fit` with a progress bar. Prints what to pass as `--model` from now on."""
    from patchwash.models.hardware import device_of
    from patchwash.models.model_file import stored_name
    from patchwash.train.ahead import workers_for
    from patchwash.train.bound_losses import LipschitzLoss
    from patchwash.train.loop import fit

    loss = LipschitzLoss(lipschitz, loss) if lipschitz else loss
    workers = workers_for(device_of(model))
    with progress("Preparing") as update:
        fit(model, images, loss, workers=workers, output=output, on_progress=update, **settings)
    print(stored_name(model, output))
