"""A regulariser that lowers a model's Lipschitz bound."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from patchwash.certify.graph import Graph, Step, walk
from patchwash.certify.lipschitz_bounds import combine
from patchwash.certify.norms import step_norm
from patchwash.certify.operations import Scale, Weighted

_FIRST_ITERATIONS = 20


class LipschitzPenalty:
    """Call it for the logarithm of an estimate of the overall bound, to add to a loss.

    Each call takes one step of power iteration (Yoshida and Miyato, 2017), which estimates from
    below: only `lipschitz` certifies. Build it after moving the model to its device.
    """

    def __init__(self, model: nn.Module, input_shape: Sequence[int]) -> None:
        self._graph = graph = Graph(model, input_shape)
        generator = torch.Generator().manual_seed(0)
        self._fixed: dict[int, float] = {}
        self._directions: dict[int, Tensor] = {}
        for number, step in enumerate(graph.precise_steps("cpu")):
            if isinstance(step.op, Weighted):
                noise = torch.randn(1, *step.input_shape, generator=generator)
                self._directions[number] = (noise / noise.norm()).to(graph.device, graph.dtype)
            else:
                self._fixed[number] = step_norm(step)
        for _ in range(_FIRST_ITERATIONS):
            self()

    def __call__(self) -> Tensor:
        steps = self._graph.steps()
        norms = {step: self._norm(number, step) for number, step in enumerate(steps)}
        one = torch.ones((), dtype=torch.float64, device=self._graph.device)
        overall = walk(steps, one, lambda step, *gains: combine(step, norms[step], *gains))
        return overall.clamp_min(1e-300).log().float()

    def _norm(self, number: int, step: Step) -> Tensor | float:
        op = step.op
        if isinstance(op, Scale) and isinstance(op.scale, Tensor):
            return op.scale.abs().max()
        if not isinstance(op, Weighted):
            return self._fixed[number]
        with torch.inference_mode(False), torch.enable_grad():
            old = self._directions[number].clone().requires_grad_()
            (new,) = torch.autograd.grad(op.apply(old, op.weight.detach()).norm(), old)
        # Weights of zero must not wipe the direction out for good.
        direction = (new / new.norm()).where(new.norm() > 0, old.detach())
        self._directions[number] = direction
        return op.apply(direction, op.weight).norm()
