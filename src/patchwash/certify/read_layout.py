"""Readers of functions that move, copy or pool values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from patchwash.certify.calls import Call, Reading, pair, reads, require
from patchwash.certify.operations import Average, Concatenate, Gather, MaxPool, Reshape

_MIXES = "across the batch"


@reads("dropout", "dropout1d", "dropout2d", "alpha_dropout", "feature_alpha_dropout", homes=[F])
@reads("contiguous", "clone", "detach", "to", "type_as", "float", "double", "half", homes=[Tensor])
@reads("clone", homes=[torch])
def _unchanged(call: Call, input: Tensor, *_: Any, **__: Any) -> Tensor:
    """The recorder refuses training mode, and any change of type or device."""
    return input


@reads("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as")
def _reshape(call: Call, input: Tensor, *_: Any, **__: Any) -> Reading:
    return Reading(Reshape, input, shape=tuple(call.output.shape[1:]))


def _positions(input: Tensor) -> Tensor:
    return torch.arange(1, input.numel() + 1, device=input.device).view(input.shape)


def _gather(input: Tensor, moved: Tensor, fill: float = 0.0) -> Reading:
    """`moved` is what became of the input's positions."""
    first, second = moved
    count = input[0].numel()
    require(second.equal(first + count * (first > 0)), _MIXES)
    return Reading(Gather, input, index=first.contiguous(), fill=fill)


@reads("getitem", "narrow", "split", "chunk", "permute", "transpose", "flip", "expand", "repeat")
@reads("unbind", "pixel_shuffle", "pixel_unshuffle")
def _move(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Reading | list[Reading]:
    require(call.varies(input), "with an index that depends on the image")
    require(call.function is not Tensor.transpose_, "in place")  # the input's old shape is gone
    moved = call.function(_positions(input), *args, **kwargs)
    if isinstance(moved, Tensor):
        return _gather(input, moved)
    return [_gather(input, part) for part in moved]


@reads("pad")
def _pad(
    call: Call, input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Reading:
    moved = F.pad(_positions(input).double(), pad, mode).long()
    return _gather(input, moved, input.new_tensor(value or 0).item())


def broadcast(call: Call, input: Tensor) -> Tensor | Reading:
    """The input, in the shape of the output."""
    if not call.varies(input) or input.shape == call.output.shape:
        return input
    require(input.ndim == call.output.ndim, _MIXES)
    return _gather(input, _positions(input).expand_as(call.output))


@reads("cat", "concat", "concatenate")
def _concatenate(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Reading:
    require(dim % call.output.ndim, _MIXES)
    return Reading(Concatenate, *tensors, dim=dim)


def _same_call(call: Call, *args: Any, **kwargs: Any) -> Callable[[Tensor], Tensor]:
    function = call.function  # and not the call, whose output would stay in memory
    return lambda x: function(x, *args, **kwargs)


@reads("mean", "sum")
def _reduce(call: Call, input: Tensor, dim: Any, keepdim: bool = False) -> Reading:
    dims = dim if isinstance(dim, Sequence) else [dim]
    require(dims and all(each is not None and each % input.ndim for each in dims), _MIXES)
    terms = input.numel() // call.output.numel()
    return Reading(Average, input, function=_same_call(call, dim, keepdim), terms=terms)


@reads("avg_pool2d")
def _average(call: Call, input: Tensor, kernel_size: Any, *args: Any, **kwargs: Any) -> Reading:
    function = _same_call(call, kernel_size, *args, **kwargs)
    require(input.ndim == 4, _MIXES)
    require(function(torch.ones_like(input)).min() > 0, "with a negative divisor")
    return Reading(Average, input, function=function, terms=math.prod(pair(kernel_size)))


def _adaptive_windows(call: Call, input: Tensor) -> list[Tensor]:
    require(input.ndim == 4, _MIXES)
    tables = []
    for side, count in zip(input.shape[2:], call.output.shape[2:], strict=True):
        outputs = torch.arange(count)[:, None]
        starts, ends = outputs * side // count, -(-(outputs + 1) * side // count)
        table = starts + torch.arange(int((ends - starts).max()))
        tables.append(table.where(table < ends, -1))
    return tables


@reads("adaptive_avg_pool2d")
def _adaptive_average(call: Call, input: Tensor, output_size: Any) -> Reading:
    terms = math.prod(table.shape[1] for table in _adaptive_windows(call, input))
    return Reading(Average, input, function=_same_call(call, output_size), terms=terms)


@reads("adaptive_max_pool2d")
def _adaptive_max(
    call: Call, input: Tensor, output_size: Any, return_indices: bool = False
) -> Reading:
    rows, columns = _adaptive_windows(call, input)
    function = _same_call(call, output_size)
    return Reading(partial(MaxPool, function, rows, columns), input)


@reads("amax")
def _global_max(call: Call, input: Tensor, dim: Any, keepdim: bool = False) -> Reading:
    dims = {each % input.ndim for each in dim} if isinstance(dim, Sequence) else None
    require(input.ndim == 4 and dims == {2, 3}, "over anything but height and width")
    rows, columns = (torch.arange(side)[None] for side in input.shape[2:])
    return Reading(partial(MaxPool, _same_call(call, dim, keepdim), rows, columns), input)


@reads("max_pool2d")
def _max(
    call: Call,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Reading:
    require(input.ndim == 4, _MIXES)
    layout = [pair(each) for each in (kernel_size, stride or kernel_size, padding, dilation)]
    tables = []
    for side, count, kernel, step, pad, gap in zip(
        input.shape[2:], call.output.shape[2:], *layout, strict=True
    ):
        table = step * torch.arange(count)[:, None] + gap * torch.arange(kernel) - pad
        tables.append(table.where((table >= 0) & (table < side), -1))
        require(tables[-1].amax(1).min() >= 0, "with a window of padding alone")
    function = _same_call(call, *layout, ceil_mode)
    return Reading(partial(MaxPool, function, *tables), input)
