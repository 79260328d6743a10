"""Sets one of our attacks beside Foolbox's and ART's, and judges all of them the same way."""

import copy
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import foolbox
import numpy as np
import torch
from art.attacks.evasion import AdversarialPatchPyTorch
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.classification import PyTorchClassifier
from common import row

import patchwash as pw

_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of the peers' budget
_ROUNDING = 1 + 1e-4
COLUMNS = (
    "Attack",
    "Model",
    "Images",
    "Budget",
    "Ours",
    "Foolbox",
    "ART",
    "Speed-up",
    "At the same strength",
)


def art_classifier(model, images, optimizer=None):
    with torch.no_grad():
        classes = model(images[:1]).shape[1]
    given = model, torch.nn.CrossEntropyLoss(), images.shape[1:], classes, optimizer
    return PyTorchClassifier(*given, clip_values=(0, 1), device_type=images.device.type)


def art_patch(model, images, target, side, steps, batch_size):
    """Returns a function that trains a universal patch, which turns by up to 20 degrees."""
    model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    attack = AdversarialPatchPyTorch(
        art_classifier(model, images),
        rotation_max=20,
        scale_min=side / images.shape[2],
        scale_max=side / images.shape[2] + 1e-6,
        learning_rate=0.1,  # ours; its default of 5 is meant for 0..255
        max_iter=steps * batch_size // len(images),
        batch_size=batch_size,
        patch_shape=(3, side, side),
        patch_type="square",
        verbose=False,
    )
    return lambda: attack.generate(images.numpy(), np.full(len(images), target))[0]


def art_epoch(net, images, labels, batch_size, steps=0):
    """Train a copy for one epoch: plainly, or against PGD of so many steps at 0.1."""
    model = copy.deepcopy(net).requires_grad_()
    trainer = art_classifier(model, images, torch.optim.Adam(model.parameters()))
    data = images.numpy(), torch.eye(trainer.nb_classes)[labels].numpy()
    if steps:
        AdversarialTrainerMadryPGD(trainer, 1, batch_size, 0.1, 0.25 / steps, steps).fit(*data)
    else:
        trainer.fit(*data, batch_size, 1)


@dataclass
class Case:
    """A model with images that it gets right."""

    name: str
    model: torch.nn.Module
    images: torch.Tensor
    labels: torch.Tensor
    eps: dict[str, float]  #: for "linf" and "l2"
    clock: Callable = time.perf_counter

    @property
    def small(self):
        return self.images.shape[2] < 64

    def first(self, count):
        some = self.images[:count], self.labels[:count]
        return Case(self.name, self.model, *some, self.eps, self.clock)

    @cached_property
    def foolbox(self):
        return foolbox.PyTorchModel(self.model, (0, 1))

    @cached_property
    def art(self):
        return art_classifier(self.model, self.images)

    def warm_up(self):
        """Lazy imports and kernel set-up belong to no attack."""
        given = self.images[:1], self.labels[:1]
        pw.attacks.fgsm(self.model, *given, eps=0.1)
        foolbox.attacks.FGSM()(self.foolbox, *given, epsilons=0.1)
        self.art.predict(given[0].numpy())

    def measure(self, attack, norm, eps, target):
        """Accuracy left in percent within `eps` or, without one, the median distance; seconds."""
        started = self.clock()
        with warnings.catch_warnings(action="ignore"):
            images = torch.as_tensor(attack()).detach().float()
        seconds = self.clock() - started
        with torch.no_grad():
            answers = self.model(images).argmax(1)
        fooled = answers != self.labels if target is None else answers == target
        change = (images - self.images).double()
        distance = {
            "linf": change.abs().amax((1, 2, 3)),
            "l2": change.flatten(1).norm(dim=1),
            "l0": (change.abs() > 1e-6).any(1).sum((1, 2)).double(),
        }[norm]
        if eps is None:
            return float(distance.where(fooled, math.inf).median()), seconds
        return 100 - 100 * float((fooled & (distance <= eps * _ROUNDING)).double().mean()), seconds


class Contest(NamedTuple):
    """`ours(budget)`, `foolbox()` and `art()` return attacked images."""

    name: str
    case: Case
    norm: str
    budget: int
    ours: Callable
    foolbox: Callable | None = None
    art: Callable | None = None
    eps: float | None = None
    target: torch.Tensor | None = None


def compare(name, case, norm, budget, ours, foolbox, art, eps, target):
    """Print the row of a `Contest`.

    The speed-ups are over the fastest peer: at equal budget, and at the least of a few smaller
    budgets with which we match the strongest peer, to one point of accuracy or 1.02 in distance.
    """
    peers = [peer and case.measure(peer, norm, eps, target) for peer in (foolbox, art)]
    figure, seconds = case.measure(lambda: ours(budget), norm, eps, target)
    figures = [f"{each[0]:.3g}" if each else "" for each in [(figure,), *peers]]
    speed_ups = ["", ""]
    if any(peers):
        strongest, fastest = map(min, zip(*filter(None, peers), strict=True))
        enough = strongest * 1.02 if eps is None else strongest + 1
        speed_ups = [f"{fastest / seconds:.1f}", "not reached"]
        if figure <= enough and math.isfinite(figure):
            for less in sorted({max(1, round(share * budget)) for share in _SHARES} - {budget}):
                reached, taken = case.measure(lambda less=less: ours(less), norm, eps, target)
                if reached <= enough and math.isfinite(reached):
                    seconds = min(seconds, taken)
                    break
            speed_ups[1] = f"{fastest / seconds:.1f}"
    row(name, case.name, len(case.images), budget, *figures, *speed_ups)
