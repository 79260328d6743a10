"""The training loop that every loss shares."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from patchwash.data.digest import digest
from patchwash.errors import PatchwashError, check_at_least
from patchwash.models.fit import Data, load_training_data
from patchwash.models.frozen import frozen
from patchwash.models.model_file import checked_path, is_built_in, save_classifier
from patchwash.models.random_state import kept_random_state, reseed
from patchwash.train.batches import Batches
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.losses import cross_entropy
from patchwash.train.muon import optimizers_for

Loss = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
"""From the model, images, labels and the run's progress in 0..1, to a scalar."""

_BUILT_IN_RATE, _OTHER_RATE = 1e-2, 3e-4
_SMALL_IMAGE = 64 * 64
_WARM_UP, _DECAY = 0.02, 0.8  # shares of the run


@torch.inference_mode(False)  # or the model would be left with weights that can never learn
def fit(
    model: nn.Module,
    data: Data,
    loss: Loss = cross_entropy,
    *,
    epochs: int = 10,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    on_progress: Callable[[int, int, str], None] | None = None,
) -> None:
    """Train the parameters that require gradients, in place and on the model's device.

    With `output`, a checkpoint is kept beside that file until the model is written to it, and
    repeating a stopped call resumes it. `on_progress` gets the steps done, their total and a label.
    """
    check_at_least(1, epochs=epochs, batch_size=batch_size)
    check_at_least(0, learning_rate=learning_rate)
    _check_loss(loss)
    path = None if output is None else checked_path(output)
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
        batches = Batches(images, batch_size, seed)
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
        with _training(model, sample):
            for step in checkpoint.remaining(steps) if checkpoint else range(steps):
                reseed(hash((seed, step)) % 2**32, device)
                progress, (inputs, labels) = (step + 1) / steps, batches[step]
                value = loss(model, inputs.to(sample), labels.to(device), progress)
                _differentiate(value, weights, f"step {step + 1} of {steps}")
                share = min(progress / _WARM_UP, 1, (1 - step / steps) / _DECAY)
                for optimizer in optimizers:
                    optimizer.param_groups[0]["lr"] = learning_rate * share
                    optimizer.step()
                if on_progress:
                    epoch = step // batches.per_epoch + 1
                    on_progress(step + 1, steps, f"Epoch {epoch}/{epochs}, loss {value.item():.2f}")
    if checkpoint:
        save_classifier(model, checkpoint.output, recipe)
        checkpoint.path.unlink(missing_ok=True)


def _check_loss(loss: Loss) -> None:
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(*range(4))
    except TypeError:
        raise PatchwashError(
            "the loss must take (model, images, labels, progress), as pw.train.PgdLoss(eps=0.1) "
            f"does and {loss!r} does not"
        ) from None


def _differentiate(value: Tensor, weights: list[nn.Parameter], when: str) -> None:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise PatchwashError("the loss must return one number, as a tensor that has a gradient")
    for weight in weights:
        weight.grad = None
    value.backward(inputs=weights)
    norm = nn.utils.clip_grad_norm_(weights, 1)
    if not (value.isfinite() & norm.isfinite()):
        raise PatchwashError(
            f"the loss is {value.item():.3g} and its gradient {norm.item():.3g} at {when}: "
            "lower the learning rate, or look for an overflow or a division by 0 in the model"
        )


@contextmanager
def _training(model: nn.Module, sample: Tensor) -> Iterator[None]:
    """Training mode, and channels-last kernels if the model allows. Both are undone afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    kernels = [(each, each.stride()) for each in model.parameters() if each.ndim == 4]

    def restore_layout() -> None:
        for kernel, stride in kernels:
            kernel.data = kernel.new_empty_strided(kernel.shape, stride).copy_(kernel.data)

    try:
        for kernel, _ in kernels:
            kernel.data = kernel.data.to(memory_format=torch.channels_last)
        try:
            with frozen(model), torch.no_grad():
                model(sample.clone())
        except (RuntimeError, TypeError):  # it flattens with `view`, or takes more than images
            restore_layout()
        model.train()
        yield
    finally:
        model.zero_grad()
        restore_layout()
        for module, training in modes:
            module.training = training
