"""How far a model's floating-point result can lie from the exact one.

The bounds are those of Higham, "Accuracy and Stability of Numerical Algorithms", chapter 3: they
hold for any order of summation, with or without fused multiply-adds. They do not hold for
convolution by a transform, which `running.direct_convolutions` rules out.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patchwash.certify.operations import Activation, Convolution, Operation, Weighted

# Added to every unit of rounding: 2^13 times our own, since bounds are computed in float64.
_OWN = 2.0**-40
# Anything flushed to zero is below 2^-126, which is a quarter of `_OWN` times this.
_FLUSHED = 2.0**-84
# 64 float32 roundings, for exp, log and tanh. It also covers softplus's step at its threshold.
_APPROXIMATION = 2.0**-18
# Far more than the difference of two float64 sums can lose, as a share of the larger.
_CANCELLED = 2.0**-20
_SHORTENED_OPERANDS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


@dataclass(frozen=True)
class Rounding:
    """The arithmetic of a model of this type on this device, under torch's current settings."""

    dtype: torch.dtype
    device: torch.device

    @property
    def small(self) -> float:
        """Below this magnitude, errors stop shrinking with the values."""
        return torch.finfo(self.dtype).tiny + _FLUSHED

    @property
    def coarsest(self) -> float:
        """The spacing of the operands in a convolution, which torch may be allowed to shorten."""
        return max(torch.finfo(self.dtype).eps, self._shortening(convolves=True))

    def error(self, op: Operation, *sizes: Tensor) -> Tensor:
        """Each output's largest error, for inputs up to `sizes`. NaN where it may overflow."""
        padded = [size + self.small for size in sizes]
        size, share = op.size(self.small, *padded) + self.small, self._share(op)
        fits = (size + op.peak(*padded)) * (1 + share) < torch.finfo(self.dtype).max
        return (share * size).where(fits, torch.nan)

    def error_if_it_fits(self, op: Operation, *sizes: Tensor) -> Tensor:
        """`error`, for a caller who rules out overflow with `ceiling`."""
        padded = [size + self.small for size in sizes]
        return (op.size(self.small, *padded) + self.small).mul_(self._share(op))

    def surely_fits(self, op: Weighted, size: Tensor) -> bool:
        """A quick test that `error(op, size)` holds no NaN: the largest input at every weight."""
        row_sums = op.magnitudes(self.small).flatten(1).sum(1)
        largest = row_sums * (size.max() + self.small) + self._offsets(op)
        return bool(largest.max() * (1 + self._share(op)) < torch.finfo(self.dtype).max)

    def ceiling(self, op: Operation, *ones: Tensor) -> float:
        """No input below it can overflow. `ones` are the inputs of one image, filled with 1.

        Sizes and peaks are affine without negative terms, so they are largest where every input
        is, and two levels give the line on which they rise.
        """

        def top(level: float) -> Tensor:
            padded = [level * each + self.small for each in ones]
            return op.size(self.small, *padded) + self.small + op.peak(*padded)

        start, limit = top(0), torch.finfo(self.dtype).max / (1 + self._share(op))
        slope = top(1) * (1 + _CANCELLED) - start
        return float(((limit - start) / slope).min())

    def spread_with_error(self, op: Weighted, radius: Tensor, size: Tensor) -> Tensor:
        """At least `op.spread(radius) + error(op, size)`, in one pass. It ignores overflow.

        With M = |W| + small, that sum is |W| radius + share (M (size + small) + |b| + small).
        M is no less than |W|, so both products may use M. `size` is overwritten.
        """
        share = self._share(op)
        widened = size.add_(self.small).mul_(share).add_(radius)
        return op.apply(widened, op.magnitudes(self.small), share * self._offsets(op))

    def _offsets(self, op: Weighted) -> Tensor:
        bias = op.weight.new_zeros(len(op.weight)) if op.bias is None else op.bias.abs()
        return bias + self.small

    def _share(self, op: Operation) -> float:
        total = op.roundings * (torch.finfo(self.dtype).eps / 2 + _OWN)
        total += op.terms * (self._sum_unit(op) + _OWN)
        if isinstance(op, Weighted):
            total += 2 * self._shortening(isinstance(op, Convolution))
        if isinstance(op, Activation) and op.kinks is None:
            total += _APPROXIMATION
        return math.expm1(min(total, 700))  # at least the product of every (1 + unit), less 1

    def _sum_unit(self, op: Operation) -> float:
        """torch adds half-precision terms in float32, except where cuBLAS is allowed not to."""
        wide = torch.finfo(torch.promote_types(self.dtype, torch.float32)).eps
        if self.device.type == "cpu":
            return wide / 2
        matmul = torch.backends.cuda.matmul
        narrow = {
            torch.float16: matmul.allow_fp16_reduced_precision_reduction
            or matmul.allow_fp16_accumulation,
            torch.bfloat16: matmul.allow_bf16_reduced_precision_reduction,
        }
        if isinstance(op, Weighted) and narrow.get(self.dtype):
            return torch.finfo(self.dtype).eps / 2
        return wide  # tensor cores truncate

    def _shortening(self, convolves: bool) -> float:
        """Without oneDNN or cuDNN, a convolution is a matrix product."""
        if self.dtype != torch.float32:
            return 0
        backends: Any = torch.backends  # its precision settings have no stubs
        used = [backends.cuda.matmul]
        if self.device.type == "cpu":
            used = [backends.mkldnn.matmul, *[backends.mkldnn.conv] * convolves]
        return max(_SHORTENED_OPERANDS.get(each.fp32_precision, 0) for each in used)
