"""Turn a cleaner into the weapon: a patch that makes it erase as much of the picture as it can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from patchwash.attacks.result import PatchResult
from patchwash.attacks.trained_patch import lavan


class _MaskedShare(nn.Module):
    """A two-class stand-in whose second logit rises with the masked share, but never wins."""

    def __init__(self, score: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.score = score

    def forward(self, images: Tensor) -> Tensor:
        share = (self.score(images) / 2).sigmoid().mean((1, 2, 3))
        return torch.stack([torch.ones_like(share), share.log()], 1)


def spread_patch(score: Callable[[Tensor], Tensor], images: Tensor, **options: Any) -> PatchResult:
    """One patch per image that drives `score` above 0 far around itself. Options are `lavan`'s."""
    return lavan(_MaskedShare(score), images, 0, target=1, **options)
