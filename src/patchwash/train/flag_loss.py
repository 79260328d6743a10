"""The loss that trains a subnetwork flag."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.attacks.batch import Batch
from patchwash.errors import PatchwashError
from patchwash.flag.adversary import dynamic_move, slopes
from patchwash.flag.base import Flag
from patchwash.flag.subnetwork import Subnetwork
from patchwash.models.frozen import frozen
from patchwash.threats.ball import Ball, check_eps, parse_norm

_ATTACK_STEPS, _LEAST_BUDGET = 5, 0.25


@dataclass(frozen=True)
class FlagLoss:
    """`loss(subnetwork, images, labels)`: tell attacked copies of half the images from the rest.

    The attack is BIM, with between a quarter of `eps` and all of it. The `dynamic` adversary of
    Metzen et al. (2017) also aims at the flag, with a weight `sigma` that is random unless given.
    """

    eps: float
    norm: str | float = "linf"
    dynamic: bool = False
    sigma: float | None = None

    def __post_init__(self) -> None:
        check_eps(self.eps, parse_norm(self.norm))
        if self.sigma is not None and not 0 <= self.sigma <= 1:
            raise PatchwashError(f"sigma is a weight from 0 to 1, not {self.sigma:g}")

    def __call__(
        self, flag: nn.Module, images: Tensor, labels: Tensor, progress: float = 1.0
    ) -> Tensor:
        if not isinstance(flag, Subnetwork):
            raise PatchwashError(f"FlagLoss trains a flag.Subnetwork, not {type(flag).__name__}")
        flag.check_fits(images)
        half = (len(images) + 1) // 2
        attacked = self._attack(flag, Batch.checked(images[:half], labels[:half], None))
        measures = flag.measure(flag.see(torch.cat([attacked, images[-half:]])))
        truth = (torch.arange(2 * half) < half).to(measures)
        return functional.binary_cross_entropy_with_logits(measures, truth)

    def _attack(self, flag: Flag, batch: Batch) -> Tensor:
        share = _LEAST_BUDGET + (1 - _LEAST_BUDGET) * torch.rand(()).item()
        ball, current = Ball(self.eps * share, parse_norm(self.norm)), batch.images.float()
        sigma = current.new_tensor(self.sigma or 0)
        if self.dynamic and self.sigma is None:
            sigma = torch.rand(len(batch)).to(current)
        move = dynamic_move(ball, current, sigma, _ATTACK_STEPS)
        with frozen(flag):
            for step in range(_ATTACK_STEPS):
                here = slopes(flag, current, batch, of_score=bool(sigma.any()))
                if not here.of_gap.any():
                    raise PatchwashError("the model has no gradient by its input to attack along")
                current = move(current, here, step)
        return current
