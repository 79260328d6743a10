"""TVR's locator in ONNX. As in PyTorch, all sums are of whole numbers, so ties stay ties."""

import torch
from onnxscript import DOUBLE, FLOAT, INT64, OnnxFunction, script
from onnxscript import opset18 as op

from patchwash.clean.tvr import BLOCKS_PER_SHORT_SIDE, EXACT_ROWS, TVRLocator, count_levels
from patchwash.export.grids import divide_up, spread_windows, window_pixels

_LEVELS = count_levels(torch.float32)


def tvr_mask(locator: TVRLocator) -> OnnxFunction:
    chosen = min(locator.block or 0, 2**31)

    @script()
    def locate(images: FLOAT) -> FLOAT:
        default = divide_up(op.ReduceMin(op.Shape(images, start=2)), BLOCKS_PER_SHORT_SIDE)
        block = op.Where(op.Equal(chosen, 0), op.Max(default, 2), chosen)
        tv = _block_tv(images, block)
        count = op.ReduceProd(op.Shape(tv, start=2))
        row = op.Reshape(tv, op.Concat(op.Shape(tv, end=2), count, axis=0))
        ranked, _ = op.TopK(row, count, largest=0)
        low, high = _quartile(ranked, 1), _quartile(ranked, 3)
        fence = op.Unsqueeze(high + (high - low) * 1.5, [3])
        flags = op.ReduceMax(op.Cast(tv > fence, to=FLOAT.dtype), [1])
        return spread_windows(flags, images, block, block)

    return locate


@script()
def _quartile(ranked: DOUBLE, quarter: INT64) -> DOUBLE:
    position = (op.Shape(ranked, start=2) - 1) * quarter
    below = op.Gather(ranked, position / 4, axis=2)
    above = op.Gather(ranked, divide_up(position, 4), axis=2)
    return below + (above - below) * op.CastLike(position % 4, ranked) / 4


@script()
def _column_steps(bands: FLOAT, axis: INT64) -> DOUBLE:
    """Sum the absolute steps along `axis` down each column of N x C x bands x rows x W."""
    end = op.Gather(op.Shape(bands), axis)
    steps = op.Abs(op.Slice(bands, [1], end, axis) - op.Slice(bands, [0], [-1], axis))
    if op.Shape(bands, start=3, end=4) > EXACT_ROWS:
        sums = op.ReduceSum(op.Cast(steps, to=DOUBLE.dtype), [3], keepdims=0)
    else:
        sums = op.Cast(op.ReduceSum(steps, [3], keepdims=0), to=DOUBLE.dtype)
    return sums


@script()
def _block_tv(images: FLOAT, block: INT64) -> DOUBLE:
    rows = window_pixels(op.Shape(images, start=2, end=3), block, block)
    columns = window_pixels(op.Shape(images, start=3), block, block)
    bands = op.Gather(op.Round(images * _LEVELS), rows, axis=2)
    down = op.Gather(_column_steps(bands, [3]), columns, axis=3)
    across = op.Gather(_column_steps(bands, [4]), columns[:, :-1], axis=3)
    return op.ReduceSum(down, [4], keepdims=0) + op.ReduceSum(across, [4], keepdims=0)
