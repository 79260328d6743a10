"""Readers of layers with weights, of sums and scaling, and of activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from patchwash.certify.calls import Call, Reading, pair, reads, require
from patchwash.certify.operations import Activation, BatchNorm, Convolution, Dense, Scale, Sum
from patchwash.certify.read_layout import broadcast

_STEEPEST_SLOPES = {
    **{"sigmoid": 0.25, "hardsigmoid": 1 / 6, "logsigmoid": 1, "tanh": 1, "softsign": 1},
    "selu": 1.7581,  # its scale times its alpha, rounded up
}
_RELU: dict[str, Any] = {"function": torch.relu, "kinks": [(0, 1)], "roundings": 0}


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


@reads("relu")
def _relu(call: Call, input: Tensor, *, inplace: bool = False) -> Reading:
    return Reading(Activation, input, **_RELU)


@reads("leaky_relu")
def _leaky(
    call: Call, input: Tensor, negative_slope: float = 0.01, *, inplace: bool = False
) -> Reading:
    leak = float(negative_slope)
    require(leak >= 0, "with a negative slope")
    shape = {"slope": max(1, leak), "kinks": [(0, 1 - leak)], "leak": leak}
    return Reading(Activation, input, function=partial(F.leaky_relu, negative_slope=leak), **shape)


@reads("prelu")
def _prelu(call: Call, input: Tensor, weight: Tensor) -> Reading:
    """As relu(x) - weight * relu(-x), which stays true if training makes a slope negative."""
    shape = (-1, *[1] * (input.ndim - 2))
    below = Reading(Activation, Reading(Scale, input, scale=-1), **_RELU)
    scaled = Reading(lambda slopes: Scale(slopes.view(shape)), below, slopes=weight)
    return Reading(Sum, Reading(Activation, input, **_RELU), scaled, weight=-1)


@reads("clamp", "clip", "clamp_min")
def _clamp(call: Call, input: Tensor, min: Any = None, max: Any = None) -> Reading:
    require(not isinstance(min, Tensor) and not isinstance(max, Tensor), "between tensors")
    low, high = -torch.inf if min is None else min, torch.inf if max is None else max
    require(low <= high, "with its limits reversed")
    kinks = [(at, gain) for at, gain in ((low, 1), (high, -1)) if abs(at) < torch.inf]
    function = partial(torch.clamp, min=low, max=high)
    return Reading(Activation, input, function=function, kinks=kinks, leak=int(low == -torch.inf))


@reads("clamp_max")
def _clamp_max(call: Call, input: Tensor, max: float) -> Any:
    return _clamp(call, input, None, max)


@reads("hardtanh")
def _hardtanh(
    call: Call, input: Tensor, min_val: float = -1, max_val: float = 1, *, inplace: bool = False
) -> Any:
    return _clamp(call, input, min_val, max_val)


@reads("relu6")
def _relu6(call: Call, input: Tensor, *, inplace: bool = False) -> Any:
    return _clamp(call, input, 0, 6)


def _smooth(
    function: Callable[[Tensor], Tensor],
    slope: float,
    reach: float,
    call: Call,
    input: Tensor,
    *,
    inplace: bool = False,
) -> Reading:
    return Reading(Activation, input, function=function, slope=slope, reach=reach)


for _name, _slope in _STEEPEST_SLOPES.items():
    reads(_name)(partial(_smooth, getattr(F, _name), _slope, max(1, _slope)))


@reads("elu")
def _elu(call: Call, input: Tensor, alpha: float = 1.0, *, inplace: bool = False) -> Reading:
    require(alpha >= 0, "with a negative alpha")
    return _smooth(partial(F.elu, alpha=alpha), max(1, alpha), alpha, call, input)


@reads("celu")
def _celu(call: Call, input: Tensor, alpha: float = 1.0, *, inplace: bool = False) -> Reading:
    require(alpha > 0, "with a negative alpha")
    return _smooth(partial(F.celu, alpha=alpha), 1, alpha, call, input)


@reads("softplus")
def _softplus(call: Call, input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Reading:
    # It steps down at the threshold, and overflows before a much larger one.
    require(beta > 0 and 20 <= threshold <= 80, "with a negative beta or an unusual threshold")
    return _smooth(partial(F.softplus, beta=beta), 1, 1 / beta, call, input)
