"""What every flag shares: the model that it watches, and a calibrated threshold."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor, nn

from patchwash.data.digest import digest
from patchwash.errors import PatchwashError
from patchwash.flag.layers import Tap, run
from patchwash.images import as_float, check_images, pass_size
from patchwash.models.hardware import device_of
from patchwash.models.isolation import isolated
from patchwash.models.logits import are_probabilities, logits_from

Shape = tuple[int, ...]

_DOUBT = 0.05  # the chance that a calibration's luck lets more false alarms through than asked
_PROBES = 2


class Seen(NamedTuple):
    """One pass through the model."""

    images: Tensor
    logits: Tensor
    features: Tensor  #: at the flag's tap
    classes: Tensor  #: the predictions, unless an attacker assumes others


class Flag(nn.Module, ABC):
    """Tells which C x H x W images of `shape` are adversarial for `model`."""

    kind: ClassVar[str]
    is_random: ClassVar[bool] = False
    model: nn.Module
    threshold: Tensor
    spread: Tensor

    def __init__(self, model: nn.Module, shape: Shape) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise PatchwashError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        # Not a submodule: the flag's modes, weights and files leave the model out.
        vars(self)["model"] = model
        self.shape, self.fingerprint = tuple(shape), fingerprint_of(model)
        self.settings: dict[str, str] = {}  #: what else rebuilds it
        self.tap: Tap | None = None
        self.draws = random.Random()
        self.register_buffer("threshold", torch.zeros((), device=device_of(model)))
        self.register_buffer("spread", torch.ones_like(self.threshold))
        with isolated(f"the model fails on images of {_text(shape)}"), torch.no_grad():
            self._takes_logarithm = are_probabilities(run(model, self.probe())[0])

    @abstractmethod
    def measure(self, seen: Seen) -> Tensor:
        """One number per image, which is higher for adversarial ones."""

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Take what the flag needs to know from clean images and their labels."""

    def forward(self, images: Tensor) -> Tensor:
        """Which images are flagged. One whose score is NaN is."""
        with torch.no_grad():
            return ~(self.score(images) <= 0)

    def score(self, images: Tensor) -> Tensor:
        """Differentiable, in standard deviations of clean images' scores. Above 0 is flagged."""
        return self.read(images)[1]

    def read(self, images: Tensor, assumed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits and the score from the same pass, as if the predictions were `assumed`."""
        logits, measures = self._measures(images, assumed)
        return logits, (measures - self.threshold) / self.spread

    @torch.inference_mode(False)  # or the score could not be differentiated afterwards
    @torch.no_grad()
    def calibrate(self, images: Tensor | Iterable[Tensor], false_alarms: float = 0.05) -> None:
        """Set the threshold on clean images, or batches of them, that the flag was not fitted to.

        With 95% confidence, it then flags at most `false_alarms` of the images like them.
        """
        least = least_images(false_alarms)
        batches = [images] if isinstance(images, Tensor) else images
        measures = torch.cat([self.spread.new_empty(0), *(self._measures(x)[1] for x in batches)])
        if len(measures) < least:
            raise PatchwashError(
                f"a false-alarm rate of {false_alarms:g} takes at least {least} clean images to "
                f"calibrate, not {len(measures)}"
            )
        if not measures.isfinite().all():
            raise PatchwashError("the flag's score is NaN or infinite on clean images")
        ranks = np.arange(len(measures))
        above = int((bdtr(ranks, len(measures), false_alarms) <= _DOUBT).sum()) - 1
        self.threshold = measures.sort(descending=True).values[max(above, 0)].clone()
        self.spread = measures.std().nan_to_num(0).clamp_min(1e-12)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """A random flag's draws are repeatable inside this block, and unforeseeable outside."""
        draws, self.draws = self.draws, random.Random(seed)
        try:
            yield
        finally:
            self.draws = draws

    def probe(self) -> Tensor:
        noise = torch.rand(_PROBES, *self.shape, generator=torch.Generator().manual_seed(0))
        return noise.to(self.threshold.device)

    def see(self, images: Tensor, assumed: Tensor | None = None) -> Seen:
        images = as_float(images).to(self.threshold.device)
        output, features = run(self.model, images, self.tap)
        logits = self.as_logits(output)
        return Seen(images, logits, features, logits.argmax(1) if assumed is None else assumed)

    def as_logits(self, output: Tensor) -> Tensor:
        return logits_from(output) if self._takes_logarithm else output

    def check_fits(self, images: Tensor) -> None:
        check_images(images)
        if images.shape[1:] != self.shape:
            raise PatchwashError(
                f"the flag was fitted to images of {_text(self.shape)}, "
                f"not {_text(images.shape[1:])}: resize them, or fit another"
            )

    def _measures(self, images: Tensor, assumed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        self.check_fits(images)
        if not len(images):
            logits, measures = self._measures(self.probe())
            return logits[:0], measures[:0]
        results, size = [], pass_size(images)
        for first in range(0, len(images), size):
            part = slice(first, first + size)
            seen = self.see(images[part], None if assumed is None else assumed[part])
            results.append((seen.logits, self.measure(seen).float()))
        all_logits, all_measures = zip(*results, strict=True)
        return torch.cat(all_logits), torch.cat(all_measures)


def least_images(false_alarms: float) -> int:
    """With fewer, even their highest score is too low a threshold."""
    if not 0 < false_alarms < 1:
        raise PatchwashError(
            f"false_alarms is a share between 0 and 1, such as 0.05, not {false_alarms:g}"
        )
    return max(2, math.ceil(math.log(_DOUBT) / math.log1p(-false_alarms)))


def fingerprint_of(model: nn.Module) -> str:
    """Of the weights alone, so that it outlives a wrapper, a file and a move to another device."""
    weights = [each for each in model.state_dict().values() if isinstance(each, Tensor)]
    return digest(*weights) if weights else digest(model)


def _text(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))
