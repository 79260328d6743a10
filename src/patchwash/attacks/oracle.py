"""A model that can only be asked. It is never copied or probed, so every query can be counted."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch
from patchwash.attacks.goals import lead_of
from patchwash.attacks.victim import Victim
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import pass_size
from patchwash.models.classifier import logits_of
from patchwash.models.isolation import isolated
from patchwash.models.logits import unsqueezed
from patchwash.models.onnx_model import load_onnx
from patchwash.models.quick.search import in_own_precision

Member = Callable[[Tensor], Any] | str | PathLike[str]
BlackBox = Member | Sequence[Member] | Victim

#: Their layers take any memory layout, whereas other code may call `view`.
_LIBRARIES = ("torch.nn.", "torchvision.", "timm.", "patchwash.models.classifier")


class Oracle(Victim):
    """Modules, functions or ONNX files that answer with logits, probabilities or class numbers."""

    def __init__(self, model: BlackBox, defense: nn.Module | None = None) -> None:
        if isinstance(model, Victim):
            defense, model = model.defense, model.models
        members = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
        super().__init__([_Asked(member) for member in members], defense)
        self._forwards = [in_own_precision(member) for member in self.models]
        self.class_count: int | None = None  #: known once scores were seen
        self._checked: Batch | None = None

    def classes(self, images: Tensor) -> Tensor:
        """Models x N. A negative number stands for no answer."""
        return _classes_of(self._answers(images))

    def fooled(self, images: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From the classes alone: whether the attack succeeded, and whether there was an answer."""
        classes = self.classes(images.to(batch.images.dtype))
        return self.won(classes, batch), (classes >= 0).all(0)

    def judge(self, images: Tensor, batch: Batch, soft: bool = True) -> tuple[Tensor, Tensor]:
        """The margin left to overcome, or NaN without scores, and the success.

        The margin is over the best rival class or, if `soft`, over all rivals together.
        """
        answers = self._answers(images.to(batch.images.dtype))
        won = self.won(_classes_of(answers), batch)
        if any(answer.ndim == 1 for answer in answers):
            return torch.full_like(won, torch.nan, dtype=torch.float32), won
        own = batch.labels if batch.targets is None else batch.targets
        margins = []
        for number, answer in enumerate(answers):
            lead = lead_of(own, self._as_logits(answer, len(images), number), soft)
            margins.append(lead if batch.targets is None else -lead)
        return margins[0] if len(margins) == 1 else torch.stack(margins).logsumexp(0), won

    def try_out(self, sample: Tensor, failure: str) -> None:
        with isolated(failure), self.session(0, sample.device):
            self.classes(sample)

    def _answers(self, images: Tensor) -> list[Tensor]:
        defended = (self.defend(part) for part in images.split(pass_size(images)))
        passes = [[forward(part) for forward in self._forwards] for part in defended]
        answers = passes[0]
        if len(passes) > 1:
            answers = [torch.cat(parts) for parts in zip(*passes, strict=True)]
        counts = {answer.shape[1] for answer in answers if answer.ndim == 2}
        if len(counts) > 1:
            raise PatchwashError("the models of an ensemble must have the same classes")
        self.class_count = min(counts, default=None)
        return answers

    def won(self, classes: Tensor, batch: Batch) -> Tensor:
        if batch is not self._checked and self.class_count:
            batch.check_classes(self.class_count)
        elif batch is not self._checked:
            least_target = None if batch.targets is None else int(batch.targets.min())
            check_at_least(0, labels=int(batch.labels.min()), target=least_target)
        self._checked = batch
        if batch.targets is None:
            return ((classes != batch.labels) & (classes >= 0)).all(0)
        return (classes == batch.targets).all(0)


class _Asked(nn.Module):
    """Gives a tensor of N x classes scores, or of N class numbers."""

    def __init__(self, model: Member) -> None:
        super().__init__()
        if isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".onnx":
            with isolated(f"cannot load {model}"):
                model = load_onnx(Path(model).expanduser())
        if not callable(model):
            raise PatchwashError(
                "the model must be an nn.Module, a function, the path of an .onnx file or a list "
                f"of them, not {model!r:.60}"
            )
        self.model = model
        self.takes_any_layout = isinstance(model, nn.Module) and all(
            type(layer).__module__.startswith(_LIBRARIES)
            and not (layer._forward_hooks or layer._forward_pre_hooks)
            for layer in model.modules()
        )

    def forward(self, images: Tensor) -> Tensor:
        quicker = self.takes_any_layout and images.is_cpu and images.dtype == torch.float32
        layout = torch.channels_last if quicker else torch.contiguous_format
        answer = logits_of(self.model(images.contiguous(memory_format=layout)))
        if not isinstance(answer, Tensor):
            try:
                answer = torch.from_numpy(np.array(answer, dtype=float))
            except (TypeError, ValueError) as error:
                raise PatchwashError(
                    f"the model must return numbers, not {answer!r:.60}"
                ) from error
        answer = unsqueezed(answer.detach().to(images.device), len(images))
        if answer.ndim == 2 and len(answer) == len(images) and answer.shape[1] > 1:
            return answer
        if answer.numel() == len(images) and not answer.double().frac().nan_to_num().any():
            return answer.flatten()
        raise PatchwashError(
            f"for {len(images)} images, the model must return as many whole class numbers or rows "
            f"of at least two scores, not {answer.dtype} of shape {tuple(answer.shape)}"
        )


def _classes_of(answers: list[Tensor]) -> Tensor:
    found = []
    for answer in answers:
        if answer.ndim == 1:
            found.append(answer.nan_to_num(-1, -1, -1).long())
        else:
            top, classes = answer.max(1)
            found.append(classes.masked_fill_(top.isnan(), -1))
    return torch.stack(found)
