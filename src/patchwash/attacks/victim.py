"""The pipeline under attack: the real one to judge with, and a quicker one to search with."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, cast, get_args

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch
from patchwash.attacks.goals import Fool, Outcome
from patchwash.clean.cleaner import Cleaner
from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.images import pass_size
from patchwash.models.classifier import Classifier
from patchwash.models.frozen import frozen
from patchwash.models.hardware import device_of
from patchwash.models.isolation import isolated
from patchwash.models.logits import are_probabilities, checked_logits, logits_from
from patchwash.models.quick.search import Forward, in_own_precision, search_copy
from patchwash.models.random_state import kept_random_state, reseed
from patchwash.threats.threat import Attacked

#: How a search treats the defence: its own gradient, the identity in its place (BPDA), or absent.
Through = Literal["gradient", "bpda", "bypass"]

_NOT_IN_UNIT_RANGE = 16  # a defence may overshoot a little, but this is 0..255
_EOT_SAMPLES = 8


def check_through(through: Through) -> Through:
    name = str(through).lower()
    check_choice("through", name, get_args(Through))
    return cast(Through, name)


class Victim:
    """One model or an ensemble, behind an optional defence that maps images to images."""

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        defense: nn.Module | None = None,
        bfloat16: bool = True,
        eot_samples: int | None = None,
    ) -> None:
        check_at_least(1, eot_samples=eot_samples)
        self.given = [model] if isinstance(model, nn.Module) else list(model)
        if not self.given or not all(isinstance(each, nn.Module) for each in self.given):
            raise PatchwashError("the model must be an nn.Module, or a list of them")
        self.models = self.given
        if defense is None and len(self.given) == 1:
            defense, rest = _split_off_cleaner(self.given[0])
            self.models = [rest]
        self.defense, self.bfloat16 = defense, bfloat16
        self.eot_samples = eot_samples
        self.returns_probabilities = False
        self.is_random: bool = False  #: known once a search has begun
        self._probed = False
        self._gave_logits: set[int] = set()  # a few logits may add up to 1 by chance
        self._stand_ins = self.models
        self._searched: list[Forward] = []

    @classmethod
    def of(
        cls,
        model: "Model",
        defense: nn.Module | None,
        bfloat16: bool = True,
        eot_samples: int | None = None,
    ) -> "Victim":
        return model if isinstance(model, Victim) else cls(model, defense, bfloat16, eot_samples)

    @property
    def device(self) -> torch.device:
        """Of the models or, if they hold no tensors, of the defence."""
        defenses = [] if self.defense is None else [self.defense]
        return device_of(nn.ModuleList([*self.models, *defenses]))

    @property
    def samples(self) -> int:
        """Over how many of the pipeline's own random draws a search averages (EOT)."""
        return self.eot_samples or (_EOT_SAMPLES if self.is_random else 1)

    def pass_size(self, images: Tensor) -> int:
        return max(1, pass_size(images) // self.samples)

    def behind(self, defense: nn.Module | None) -> "Victim":
        """The same models with another defence, sharing their search copies."""
        other = Victim(self.models, defense, self.bfloat16, self.eot_samples)
        other._stand_ins, other._searched = self._stand_ins, self._searched
        return other

    def standing_in_for(self, wrapper: nn.Module) -> "Victim":
        """Judge with `wrapper`, a slow classifier built on these models, but search with them."""
        other = Victim(wrapper, None, self.bfloat16)
        other._stand_ins, other._searched = self._stand_ins, self._searched
        return other

    def uncopied(self) -> "Victim":
        """Search with the models themselves, for a job too short to repay a quicker copy."""
        if any(p.element_size() < 4 for model in self._stand_ins for p in model.parameters()):
            return self  # half precision loses small gradients
        other = copy.copy(self)
        other._searched = [in_own_precision(model) for model in self._stand_ins]
        return other

    @contextmanager
    def session(self, seed: int, device: torch.device) -> Iterator[torch.Generator]:
        """Run an attack whatever mode the caller is in, and put everything back afterwards."""
        with ExitStack() as stack:
            for module in (*self.given, *self._stand_ins, self.defense):
                if module is not None:
                    stack.enter_context(frozen(module))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(device.type, enabled=False))
            # Randomised models and defences draw from the global generators.
            stack.enter_context(kept_random_state(device))
            reseed(seed + 1, device)
            yield torch.Generator().manual_seed(seed)

    def logits(self, images: Tensor) -> Tensor:
        """The real pipeline's answer, models x N x classes."""
        models = [in_own_precision(model) for model in self.models]
        parts = images.split(pass_size(images))
        return torch.cat([self._run(models, self.defend(part)) for part in parts], 1)

    def judge(self, images: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss and the success of attacked images, on the real pipeline."""
        return judge_logits(self.logits(images.to(batch.images.dtype)), images, batch)

    def outcome(
        self,
        attacked: Attacked,
        batch: Batch,
        searched: Tensor | None = None,
        through: Through = "bpda",
    ) -> Outcome:
        """What the real pipeline makes of an attack, or the quick one of the images `searched`."""
        if searched is None:
            logits = self.logits(attacked.images.to(batch.images.dtype))
        else:
            logits = self.search_logits(searched, through)
        batch.check_classes(logits.shape[2])
        return Outcome(attacked.images, attacked.mask, logits, batch.labels, batch.targets)

    def search_logits(self, images: Tensor, through: Through) -> Tensor:
        """The quick pipeline's answer, (`samples` x models) x N x classes."""
        if not self._searched:
            self._searched += [_quicker(m, images[:1], self.bfloat16) for m in self._stand_ins]
        if not self._probed:
            with torch.no_grad():
                once, again = (self._search_once(images[:1], "gradient") for _ in range(2))
            self.is_random = not torch.allclose(once, again, 1e-4, 1e-5, equal_nan=True)
            self._probed = True
        return torch.cat([self._search_once(images, through) for _ in range(self.samples)])

    def _search_once(self, images: Tensor, through: Through) -> Tensor:
        return self._run(self._searched, self.defend_in_search(images, through))

    def defend_in_search(self, images: Tensor, through: Through) -> Tensor:
        if self.defense is not None and through == "gradient":
            images = self.defend(images)
        elif self.defense is not None and through == "bpda":
            defended = self.defend(images.detach()).detach()
            if defended.shape[2:] != images.shape[2:]:
                images = nn.functional.interpolate(images, defended.shape[2:], mode="bilinear")
            images = defended + (images - images.detach())
        return images

    def defend(self, images: Tensor) -> Tensor:
        if self.defense is None:
            return images
        defended = in_own_precision(self.defense)(images)
        if defended.ndim != 4 or defended.max() > _NOT_IN_UNIT_RANGE:
            raise PatchwashError(
                "the defence must return N x C x H x W images in [0, 1], not shape "
                f"{tuple(defended.shape)} with values up to {defended.max():.3g}"
            )
        return defended

    def try_out(self, sample: Tensor, failure: str) -> None:
        """One pass, so that a pipeline which cannot run is refused in a line, before any work."""
        with isolated(failure), self.session(0, sample.device):
            self.logits(sample)

    def _run(self, models: list[Forward], images: Tensor) -> Tensor:
        outputs = [self._as_logits(model(images), len(images), n) for n, model in enumerate(models)]
        if len({output.shape for output in outputs}) > 1:
            raise PatchwashError("the models of an ensemble must have the same classes")
        return torch.stack(outputs)

    def _as_logits(self, output: Tensor, count: int, number: int) -> Tensor:
        output = checked_logits(output, count)
        if number in self._gave_logits or not are_probabilities(output):
            self._gave_logits.add(number)
            return output
        if not self.returns_probabilities:
            self.returns_probabilities = True
            warnings.warn(
                "the model returns probabilities, not logits: attacking their logarithm",
                stacklevel=2,
            )
        return logits_from(output)


def judge_logits(logits: Tensor, images: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    batch.check_classes(logits.shape[2])
    return Fool().assess(Outcome(images, images[:, :1], logits, batch.labels, batch.targets))


def _quicker(model: nn.Module, sample: Tensor, bfloat16: bool) -> Forward:
    """The search copy, until it fails: a `view` may fit its layout for one image and no more."""
    current, exact = search_copy(model, sample, bfloat16), in_own_precision(model)

    def forward(images: Tensor) -> Tensor:
        nonlocal current
        try:
            return current(images)
        except RuntimeError:
            current = exact
        return exact(images)

    return forward


def _split_off_cleaner(model: nn.Module) -> tuple[nn.Module | None, nn.Module]:
    inner = model.net if isinstance(model, Classifier) and not model.normalises else model
    if type(inner) is nn.Sequential and isinstance(inner[0], Cleaner):
        return inner[0], nn.Sequential(*list(inner)[1:])
    return None, model


Model = nn.Module | Sequence[nn.Module] | Victim
