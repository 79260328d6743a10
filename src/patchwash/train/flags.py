"""Fit a flag to a model, and calibrate it on images that the fit has not seen."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch
from patchwash.data.labelled import LabelledImages
from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.flag.adversary import static_attack
from patchwash.flag.artifacts import Combined
from patchwash.flag.base import Flag, least_images
from patchwash.flag.files import KINDS, save
from patchwash.flag.subnetwork import Subnetwork
from patchwash.images import pass_size
from patchwash.models.fit import Data, load_data_for
from patchwash.models.isolation import isolated
from patchwash.models.model_file import checked_path
from patchwash.threats.ball import Ball, chosen_eps, parse_norm
from patchwash.train import team
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.flag_loss import FlagLoss
from patchwash.train.loop import Progress, learn

_LEAST_FITTED, _MOST_FITTED = 8, 10_000
_ALARMS_SEEN = 100  # enough calibration images to see this many false alarms, if there are
_MOST_WEIGHED = 500
_STEPS, _MOST_EPOCHS, _BATCH_SIZE, _LEARNING_RATE = 300, 20, 64, 1e-2
_SETTINGS = {
    "subnetwork": ("eps", "norm", "layer", "dynamic", "sigma", "epochs"),
    "combined": ("eps", "norm"),
}


def fit_flag(
    method: str,
    model: nn.Module,
    data: Data,
    *,
    false_alarms: float = 0.05,
    eps: float | None = None,
    norm: str | float | None = None,
    layer: str | None = None,
    dynamic: bool = False,
    sigma: float | None = None,
    epochs: int | None = None,
    seed: int = 0,
    workers: int = 0,
    output: str | os.PathLike[str] | None = None,
    on_progress: Progress | None = None,
) -> Flag:
    """A calibrated flag. See docs/harden.md.

    The model must not have been trained on `data`, since the flag is calibrated on part of it. Of
    a folder of IDX files, the training split fits it and the end of the test split calibrates it.

    With `output` it is saved there, and repeating a subnetwork's stopped training resumes it.
    """
    check_choice("flag", kind := method.lower(), KINDS)
    given = eps, norm, layer, dynamic or None, sigma, epochs
    for name, value in zip(_SETTINGS["subnetwork"], given, strict=True):
        if value is not None and name not in _SETTINGS.get(kind, ()):
            raise PatchwashError(f"{name} does not apply to the flag {kind}")
    check_at_least(1, epochs=epochs)
    path = None if output is None else checked_path(output)
    least = least_images(false_alarms)
    wanted = max(least, math.ceil(_ALARMS_SEEN / false_alarms))
    images = load_data_for(model, data, _MOST_FITTED + wanted, training=True)
    if len(images) < least + _LEAST_FITTED:
        raise PatchwashError(
            f"a flag with a false-alarm rate of {false_alarms:g} takes at least "
            f"{least + _LEAST_FITTED} images, not {len(images)}: add some, or allow more alarms"
        )
    unseen = _test_split(model, data, images, least) or images
    held_out = range(len(unseen))[-max(least, min(wanted, len(unseen) // 3)) :]
    count = held_out.start if unseen is images else min(len(images), _MOST_FITTED)
    shape, norm = tuple(images[0][0].shape), parse_norm(norm or "linf")
    loss = FlagLoss(chosen_eps(eps, norm, shape), norm, dynamic, sigma)
    checkpoint = None

    def batches(source: LabelledImages, rows: range, label: str) -> Iterator[tuple[Tensor, Tensor]]:
        size = pass_size(source.stack([0]))
        for first in range(0, len(rows), size):
            some = rows[first : first + size]
            yield source.stack(some), torch.tensor(source.labels[some.start : some.stop])
            if on_progress:
                on_progress(first + len(some), len(rows), label)

    with isolated("cannot fit the flag"), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        flag = (
            Subnetwork(model, shape, layer) if kind == "subnetwork" else KINDS[kind](model, shape)
        )
        with flag.seeded(seed):
            known = count - min(_MOST_WEIGHED, count // 3) if kind == "combined" else count
            flag.learn(batches(images, range(known), "Reading"))
            if isinstance(flag, Combined):
                _weigh(flag, batches(images, range(known, count), "Attacking"), loss, seed)
            if isinstance(flag, Subnetwork):
                fitted = images.first(count)
                checkpoint = _train(flag, fitted, loss, epochs, seed, workers, path, on_progress)
            clean = (each for each, _ in batches(unseen, held_out, "Calibrating"))
            flag.calibrate(clean, false_alarms)
    if path:
        finish = checkpoint.finish if checkpoint else team.by_leader
        finish(lambda: save(flag, path))
    return flag.requires_grad_(False).eval()


def _test_split(
    model: nn.Module, data: Data, training: LabelledImages, least: int
) -> LabelledImages | None:
    """If the data has one. A model is surer of what it learnt from, which hides false alarms."""
    if not isinstance(data, str | os.PathLike):
        return None
    test = load_data_for(model, data, check_accuracy=False)
    if test.names[0] == training.names[0]:
        return None
    if len(test) < least:
        raise PatchwashError(
            f"calibrating at this false-alarm rate takes {least} test images, not {len(test)}: "
            "add some, or allow more alarms"
        )
    return test


def _train(
    flag: Subnetwork,
    images: LabelledImages,
    loss: FlagLoss,
    epochs: int | None,
    seed: int,
    workers: int,
    path: Path | None,
    on_progress: Progress | None,
) -> Checkpoint | None:
    size = _BATCH_SIZE if max(flag.shape) <= 64 else _BATCH_SIZE // 4
    return learn(
        flag,
        images,
        loss,
        epochs=epochs or min(_MOST_EPOCHS, math.ceil(_STEPS * size / len(images))),
        batch_size=size,
        learning_rate=_LEARNING_RATE,
        seed=seed,
        workers=workers,
        path=path,
        on_progress=on_progress,
    )


def _weigh(
    flag: Combined, batches: Iterator[tuple[Tensor, Tensor]], loss: FlagLoss, seed: int
) -> None:
    """On the paper's two BIMs: one stops at the boundary, and one takes all its steps."""
    clean, adversarial = [], []
    for images, labels in batches:
        clean.append(flag.both(seen := flag.see(images)))
        batch = Batch.checked(seen.images, labels, None)
        for stop in (True, False):
            found = static_attack(
                flag.model, batch, Ball(loss.eps, parse_norm(loss.norm)), seed, stop
            )
            counted = found.success & (seen.classes == batch.labels)
            adversarial.append(flag.both(flag.see(found.images))[counted])
    flag.weigh(torch.cat(clean), torch.cat(adversarial))
