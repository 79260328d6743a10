"""The frame around every attack that changes whole images within a norm."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.result import Result
from patchwash.attacks.victim import Model, Through, Victim, check_through
from patchwash.errors import PatchwashError, check_choice
from patchwash.images import as_float
from patchwash.threats.ball import Norm, as_stored, size_of

_LARGEST = 1e30  # any more soon overflows single precision


class Options(TypedDict, total=False):
    """See docs/attacks.md."""

    seed: int
    defense: nn.Module | None
    through: Through
    eot_samples: int | None
    bfloat16: bool
    eight_bit: bool


def check_finite(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(value, float) and abs(value) > _LARGEST:
            raise PatchwashError(f"{name} must be finite, not {value:g}")


@dataclass(frozen=True)
class Job:
    victim: Victim
    batch: Batch
    generator: torch.Generator
    through: Through
    eight_bit: bool

    @property
    def originals(self) -> Tensor:
        return as_float(self.batch.images)

    def stored(self, images: Tensor) -> Tensor:
        """As the result will hold them."""
        return as_stored(images, self.batch.images.dtype, self.eight_bit)

    def result(
        self, images: Tensor, norm: Norm, *, success: Tensor, queries: Tensor, blind: Tensor
    ) -> Result:
        """`success` must be the real pipeline's verdict on these very images."""
        images = images.to(self.batch.images.dtype)
        distance = size_of(as_float(images) - self.originals, norm)
        return Result(images, success, distance, queries, blind & ~success).checked()


@contextmanager
def job_for(
    model: Model,
    images: Tensor,
    labels: Classes,
    target: Classes | None,
    **options: Unpack[Options],
) -> Iterator[Job]:
    """Check the input, and keep the model and the random state safe while the attack runs."""
    for name in options:
        check_choice("option", name, Options.__annotations__)
    through = check_through(options.get("through", "bpda"))
    batch = Batch.checked(images, labels, target)
    victim = Victim.of(
        model, options.get("defense"), options.get("bfloat16", True), options.get("eot_samples")
    )
    with victim.session(options.get("seed", 0), images.device) as generator:
        yield Job(victim, batch, generator, through, options.get("eight_bit", False))
