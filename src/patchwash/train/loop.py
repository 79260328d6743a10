"""The training loop that every loss shares."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from patchwash.data.digest import digest
from patchwash.errors import PatchwashError, check_at_least
from patchwash.models.fit import Data, load_training_data
from patchwash.models.frozen import frozen
from patchwash.models.model_file import checked_path, is_built_in, save_classifier
from patchwash.models.random_state import kept_random_state, reseed
from patchwash.train import team
from patchwash.train.ahead import ahead
from patchwash.train.batches import Batches
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.losses import cross_entropy
from patchwash.train.muon import optimizers_for
from patchwash.train.step import descend, schedule

Loss = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
"""From the model, images, labels and the run's progress in 0..1, to a scalar."""
Progress = Callable[[int, int, str], None]

_BUILT_IN_RATE, _OTHER_RATE = 1e-2, 3e-4
_SMALL_IMAGE = 64 * 64
_WARM_UP, _DECAY = 0.02, 0.8  # shares of the run
_ADVICE = "lower the learning rate, or look for an overflow or a division by 0 in the model"


def fit(
    model: nn.Module,
    data: Data,
    loss: Loss = cross_entropy,
    *,
    epochs: int = 10,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    workers: int = 0,
    output: str | os.PathLike[str] | None = None,
    on_progress: Progress | None = None,
) -> None:
    """Train the parameters that require gradients, in place and on the model's device.

    With `output`, a checkpoint is kept beside that file until the model is written to it, and
    repeating a stopped call resumes it. `on_progress` gets the steps done, their total and a label.
    `workers` are threads that read large data ahead, unless it is randomly augmented.
    """
    checkpoint = learn(
        model,
        data,
        loss,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        workers=workers,
        path=None if output is None else checked_path(output),
        on_progress=on_progress,
    )
    if checkpoint:
        checkpoint.finish(lambda: save_classifier(model, checkpoint.output, checkpoint.recipe))


@torch.inference_mode(False)  # or the model would be left with weights that can never learn
def learn(
    model: nn.Module,
    data: Data,
    loss: Loss,
    *,
    epochs: int,
    batch_size: int | None,
    learning_rate: float | None,
    seed: int,
    workers: int,
    path: Path | None,
    on_progress: Progress | None,
) -> Checkpoint | None:
    """`fit`, short of writing to `path`: the caller finishes the checkpoint."""
    check_at_least(1, epochs=epochs, batch_size=batch_size)
    check_at_least(0, learning_rate=learning_rate, workers=workers)
    _check_loss(loss)
    images = load_training_data(model, data)
    weights = [each for each in model.parameters() if each.requires_grad]
    if not weights:
        raise PatchwashError("the model has no weights to train: none of them requires a gradient")
    if any(each.dtype == torch.float16 for each in weights):  # Adam would divide by zero
        raise PatchwashError("float16 weights are too coarse to train: call model.float() first")
    if learning_rate is None:
        learning_rate = _BUILT_IN_RATE if is_built_in(model) else _OTHER_RATE
    device, optimizers = weights[0].device, optimizers_for(weights)

    with kept_random_state(device), torch.enable_grad():
        sample = images.stack([0, 0]).to(weights[0].detach())
        batch_size = batch_size or (128 if sample.shape[2:].numel() <= _SMALL_IMAGE else 16)
        batches = Batches(images, batch_size, seed, device)
        steps = epochs * batches.per_epoch
        # The weights are left out: a stopped call has changed them, and may still be repeated.
        layout = [(name, each.shape, each.requires_grad) for name, each in model.named_parameters()]
        recipe = {
            "model": digest(getattr(model, "name", None), layout),
            "data": batches.fingerprint,
            "loss": re.sub(r" at 0x\w+", "", repr(loss)),
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "seed": seed,
        }
        checkpoint = Checkpoint(path, recipe, model, optimizers) if path else None
        reading = ahead(batches.__getitem__, steps, workers if batches.may_be_read_ahead else 0)
        with _training(model, weights, sample), reading as batch_of:
            for step in checkpoint.remaining(steps) if checkpoint else range(steps):
                reseed((hash((seed, step)) + team.rank()) % 2**32, device)
                inputs, labels = batch_of(step)
                value = loss(model, inputs.to(sample), labels.to(device), (step + 1) / steps)
                _check_value(value)
                rate = learning_rate * schedule(step, steps, _WARM_UP * steps, _DECAY)
                advice = f"at step {step + 1} of {steps}: {_ADVICE}"
                mean = descend(value, optimizers, rate, count=len(labels), clip=1, advice=advice)
                if on_progress:
                    epoch = step // batches.per_epoch + 1
                    on_progress(step + 1, steps, f"Epoch {epoch}/{epochs}, loss {mean:.2f}")
    return checkpoint


def _check_loss(loss: Loss) -> None:
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(*range(4))
    except TypeError:
        raise PatchwashError(
            "the loss must take (model, images, labels, progress), as pw.train.PgdLoss(eps=0.1) "
            f"does and {loss!r} does not"
        ) from None


def _check_value(value: Tensor) -> None:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise PatchwashError("the loss must return one number, as a tensor that has a gradient")


@contextmanager
def _training(model: nn.Module, weights: list[nn.Parameter], sample: Tensor) -> Iterator[None]:
    """Training mode, and channels-last kernels if the model allows. Both are undone afterwards."""
    kernels = [(each, each.stride()) for each in model.parameters() if each.ndim == 4]

    def restore_layout() -> None:
        for kernel, stride in kernels:
            kernel.data = kernel.new_empty_strided(kernel.shape, stride).copy_(kernel.data)

    try:
        for kernel, _ in kernels:
            kernel.data = kernel.data.to(memory_format=torch.channels_last)
        with frozen(model):
            try:
                with torch.no_grad():
                    model(sample.clone())
            except (RuntimeError, TypeError):  # it flattens with `view`, or takes more than images
                restore_layout()
            for weight in weights:
                weight.requires_grad = True
            model.train()
            yield
    finally:
        model.zero_grad()
        restore_layout()
