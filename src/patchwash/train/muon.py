"""The optimisers of our training loops."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, optim

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1
_QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 5
_SHORT_SIDES = range(16, 257)  # below, a layer is the first or the last; above, Muon costs too much


def optimizers_for(parameters: Sequence[Tensor]) -> list[optim.Optimizer]:
    """Muon for the matrices where it needs far fewer steps, and Adam for the rest."""
    matrices = [each for each in parameters if _suits_muon(each)]
    rest = [each for each in parameters if not _suits_muon(each)]
    # The fused kernel pairs values by their place in memory, and kernels' layouts may differ.
    fused = all(each.stride() == (1,) and each.is_floating_point() for each in rest) or None
    adam = optim.Adam([{"params": rest}], betas=(0.9, 0.99), fused=fused)
    return [Muon([{"params": matrices}], {}), adam]


def _suits_muon(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight.shape[1:].numel()) in _SHORT_SIDES


class Muon(optim.Optimizer):
    """Jordan et al. (2024), with steps of Adam's size.

    torch's own always computes in bfloat16, which takes longer than a small net's whole
    training step on a CPU that only emulates it.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            gradient = weight.grad.flatten(1).contiguous()
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            update = _orthogonalised(gradient.lerp(momentum, _MOMENTUM))
            size = group["lr"] * 0.2 * math.sqrt(max(update.shape))
            weight.mul_(1 - group["lr"] * _WEIGHT_DECAY)
            weight.sub_(update.reshape(weight.shape), alpha=size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration, on the Gram matrix since that is the smaller one."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix.float() / matrix.float().square().sum().sqrt().clamp_min(1e-12)
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), device=gram.device)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix
