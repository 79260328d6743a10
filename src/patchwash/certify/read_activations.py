"""Readers of activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from patchwash.certify.calls import Call, Reading, reads, require
from patchwash.certify.operations import Activation, Scale, Sum

_STEEPEST_SLOPES = {
    **{"sigmoid": 0.25, "hardsigmoid": 1 / 6, "logsigmoid": 1, "tanh": 1, "softsign": 1},
    "selu": 1.7581,  # its scale times its alpha, rounded up
}
_RELU: dict[str, Any] = {"function": torch.relu, "kinks": [(0, 1)], "roundings": 0}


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
