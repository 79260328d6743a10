"""Upper bounds on how much one operation can stretch a change, in the L2 norm."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from patchwash.certify import operations as ops
from patchwash.certify.graph import Step
from patchwash.errors import PatchwashError

_ROUND_UP = 1 + 1e-7  # far more than float64 loses in a Gram matrix and its factors
_LARGEST_EXPLICIT = 512  # inputs of a convolution whose whole matrix is used
_VALUES_AT_ONCE = 2**18


def step_norm(step: Step) -> float:
    """For a step on the CPU. 1 for sums and concatenations, whose inputs `combine` joins."""
    match op := step.op:
        case ops.Weighted(weight=factors) | ops.Scale(scale=factors) if not _is_finite(factors):
            raise PatchwashError(f"the weights of {step.layer or step.kind} are NaN or infinite")
        case ops.Dense():
            return _largest_singular_value([op.weight[None]])
        case ops.Convolution() if (count := step.input_shape.numel()) <= _LARGEST_EXPLICIT:
            basis = torch.eye(count).double().view(count, *step.input_shape)
            return _largest_singular_value([op.apply(basis, op.weight).view(1, count, -1)])
        case ops.Convolution():
            return _largest_singular_value(_frequency_responses(op, step))
        case ops.Scale():
            return float(torch.as_tensor(op.scale, dtype=torch.float64).abs().max())
        case ops.Average():
            return schur_bound(op, torch.zeros(1, *step.input_shape, dtype=torch.float64))
        case ops.MaxPool():
            return math.sqrt(_most_uses(op.rows + 1) * _most_uses(op.columns + 1))
        case ops.Gather():
            return math.sqrt(_most_uses(op.index))
        case ops.Activation():
            return op.slope
    return 1.0


def _is_finite(factors: Tensor | float) -> bool:
    return bool(torch.as_tensor(factors, dtype=torch.float64).isfinite().all())


def _most_uses(positions: Tensor) -> int:
    """Position 0 is padding."""
    return int(positions.flatten().bincount(minlength=2)[1:].max())


def schur_bound(function: Callable[[Tensor], Tensor], zeros: Tensor) -> float:
    """For an affine map without negative coefficients: from its largest row and column sums."""
    with torch.inference_mode(False), torch.enable_grad():
        ones = (zeros + 1).requires_grad_()
        rows = function(ones) - function(zeros)
        (columns,) = torch.autograd.grad(rows.sum(), ones)
    return float((rows.detach().max() * columns.max()).sqrt()) * _ROUND_UP


def _frequency_responses(op: ops.Convolution, step: Step) -> Iterator[Tensor]:
    """Batches of matrices whose singular values are those of a circular convolution.

    On a torus with room for the padding, the real convolution is a submatrix of that one. The
    Fourier transform makes it block diagonal (Sedghi, Gupta and Long, 2019), once each phase of
    the stride is taken as a channel of its own.
    """
    factors = []
    for axis in (0, 1):
        stride, side = op.stride[axis], step.input_shape[axis + 1] + max(op.padding[axis])
        period = max(-(-side // stride), step.shape[axis + 1])
        taps = op.dilation[axis] * torch.arange(op.weight.shape[axis + 2])
        in_phase = (taps % stride).unique()[:, None] == taps % stride
        # The kernel is real, so half of one axis mirrors the other half.
        frequencies = torch.arange(period // 2 + 1 if axis else period, dtype=torch.float64)
        waves = (-2j * math.pi / period * frequencies[:, None, None] * (taps // stride)).exp()
        factors.append(waves * in_phase)
    rows, columns = factors  # frequency x phase x tap
    kernel = op.weight.to(rows.dtype).flatten(2).flatten(0, 1)
    size = (len(kernel) + kernel.shape[1]) * rows.shape[1] * columns.shape[1]
    # In a scattered order, the largest so far is soon near the largest of all.
    order = torch.randperm(len(rows) * len(columns), generator=torch.Generator().manual_seed(0))
    for part in order.split(max(1, _VALUES_AT_ONCE // size)):
        row, column = rows[part // len(columns)], columns[part % len(columns)]
        phases = torch.einsum("fpk,fql->fklpq", row, column).flatten(3).flatten(1, 2)
        yield (kernel @ phases).reshape(len(part) * op.groups, len(op.weight) // op.groups, -1)


def _largest_singular_value(batches: Iterable[Tensor]) -> float:
    best = 0.0
    for batch in batches:
        gram = batch @ batch.mH if batch.shape[1] <= batch.shape[2] else batch.mH @ batch
        # A Cholesky factor proves that no eigenvalue exceeds `best`, and costs less than they do.
        room = -gram
        room.diagonal(dim1=1, dim2=2).add_(best)
        if len(larger := gram[torch.linalg.cholesky_ex(room).info > 0]):
            best = max(best, float(torch.linalg.eigvalsh(larger).max()))
    return math.sqrt(best) * _ROUND_UP
