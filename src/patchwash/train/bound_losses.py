"""Losses that tighten a certificate's bounds. They are called like those of `losses`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch import Tensor, nn
from torch.nn import functional

from patchwash.certify.intervals import MarginBound
from patchwash.certify.penalty import LipschitzPenalty
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import check_images
from patchwash.train.loop import Loss
from patchwash.train.losses import check_pixel_budget, cross_entropy

T = TypeVar("T")

_PLAIN, _RAMP = 0.02, 0.4  # shares of the run


class _Reading(Generic[T]):
    """Reading a model is slow, so it is repeated only for another model or kind of image."""

    def __init__(self, read: Callable[[nn.Module, Sequence[int]], T]) -> None:
        self._read = read
        self._key: object = None

    def __call__(self, model: nn.Module, images: Tensor) -> T:
        check_images(images)
        if (key := (model, images.shape[1:], images.device, images.dtype)) != self._key:
            self._value, self._key = self._read(model, images.shape[1:]), key
        return self._value


@dataclass(frozen=True)
class IbpLoss:
    """Gowal et al., "On the Effectiveness of Interval Bound Propagation" (2018).

    The budget grows from 0 to `eps`, while the plain loss's share falls from 1 to `kappa`.
    """

    eps: float
    kappa: float = 0.0
    _bound: _Reading[MarginBound] = field(
        default_factory=lambda: _Reading(MarginBound), init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        check_at_least(0, eps=self.eps)
        check_pixel_budget(self.eps)
        if not 0 <= self.kappa < 1:
            raise PatchwashError(f"kappa must be at least 0 and below 1, not {self.kappa}")

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
    ) -> Tensor:
        bound = self._bound(model, images)  # first, so that an unsupported model fails at once
        ramp = min(1, (progress - _PLAIN) / _RAMP)
        if ramp <= 0:
            return cross_entropy(model, images.clone(), labels)
        kappa = 1 - ramp * (1 - self.kappa)
        plain = kappa * cross_entropy(model, images.clone(), labels) if kappa else 0
        margins = bound(images, labels, ramp * self.eps)
        return plain + (1 - kappa) * functional.cross_entropy(-margins, labels)


@dataclass(frozen=True)
class LipschitzLoss:
    """Another loss, plus `weight` times the logarithm of the model's estimated Lipschitz bound."""

    weight: float
    loss: Loss = cross_entropy
    _penalty: _Reading[LipschitzPenalty] = field(
        default_factory=lambda: _Reading(LipschitzPenalty), init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        check_at_least(0, weight=self.weight)

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
    ) -> Tensor:
        penalty = self._penalty(model, images)
        # The logarithm has no floor, and would reward shrinking the model to nothing.
        return self.loss(model, images, labels, progress) + self.weight * functional.softplus(
            penalty()
        )
