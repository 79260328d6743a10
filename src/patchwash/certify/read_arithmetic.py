"""Readers of layers with weights, and of sums and scaling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from patchwash.certify.calls import Call, Reading, pair, reads, require
from patchwash.certify.operations import BatchNorm, Convolution, Dense, Scale, Sum
from patchwash.certify.read_layout import broadcast


@reads("linear")
def _linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Reading:
    require(weight.ndim == 2 and (bias is None or bias.ndim == 1), "with these shapes")
    return Reading(Dense, input, weight=weight, bias=bias)


@reads("matmul", "mm")
def _matmul(call: Call, input: Tensor, other: Tensor) -> Reading:
    require(other.ndim == 2, "with anything but a matrix")
    return Reading(lambda matrix: Dense(matrix.T, None), input, matrix=other)


@reads("conv2d")
def _conv(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Reading:
    require(input.ndim == 4, "across the batch")
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(pair(dilation), weight.shape[2:], strict=True)]
    else:
        totals = [2 * side for side in pair(0 if padding == "valid" else padding)]
    sides = tuple((total // 2, total - total // 2) for total in totals)
    layout = {"stride": pair(stride), "padding": sides, "dilation": pair(dilation)}
    return Reading(Convolution, input, weight=weight, bias=bias, groups=groups, **layout)


@reads("batch_norm", homes=[F])
def _batch_norm(
    call: Call,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,  # the recorder has refused True
    momentum: float,
    eps: float,
) -> Reading:
    shape = (-1, *[1] * (input.ndim - 2))
    weight = torch.ones_like(running_var) if weight is None else weight
    bias = torch.zeros_like(running_var) if bias is None else bias

    def make(vectors: list[Tensor]) -> BatchNorm:
        mean, variance, gain, offset = (vector.view(shape) for vector in vectors)
        return BatchNorm(mean, variance, gain, offset, eps)

    return Reading(make, input, vectors=[running_mean, running_var, weight, bias])


def _scaled(call: Call, input: Tensor, make: Callable[..., Scale], **constants: Any) -> Reading:
    for constant in constants.values():
        if isinstance(constant, Tensor) and not call.varies(constant):
            shared = constant.ndim < call.output.ndim or len(constant) == 1
            require(shared, "with a constant for each image")
    return Reading(make, broadcast(call, input), **constants)


@reads("add", "radd")
def _add(call: Call, input: Any, other: Any, *, alpha: float = 1) -> Reading:
    if not call.varies(input):
        return _scaled(call, other, Scale, scale=alpha, shift=input)
    if not call.varies(other):
        return _scaled(call, input, lambda shift: Scale(1, alpha * shift), shift=other)
    return Reading(Sum, broadcast(call, input), broadcast(call, other), weight=alpha)


@reads("sub", "subtract")
def _subtract(call: Call, input: Any, other: Any, *, alpha: float = 1) -> Any:
    return _add(call, input, other, alpha=-alpha)


@reads("rsub")
def _subtract_from(call: Call, input: Any, other: Any) -> Any:
    return _subtract(call, other, input)


@reads("mul", "rmul", "multiply")
def _multiply(call: Call, input: Any, other: Any) -> Any:
    return _add_product(call, 0, input, other)


@reads("addcmul")
def _add_product(call: Call, input: Any, tensor1: Any, tensor2: Any) -> Reading:
    x, scale = (tensor1, tensor2) if call.varies(tensor1) else (tensor2, tensor1)
    return _scaled(call, x, Scale, scale=scale, shift=input)


@reads("div", "divide", "truediv", "true_divide")
def _divide(call: Call, input: Any, other: Any) -> Reading:
    require(call.varies(other) or torch.as_tensor(other, dtype=torch.float64).all(), "by zero")
    return _scaled(call, input, lambda by: Scale(1 / by), by=other)


@reads("neg")
def _negate(call: Call, input: Tensor) -> Reading:
    return Reading(Scale, input, scale=-1)
