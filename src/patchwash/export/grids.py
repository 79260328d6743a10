"""Sizes, windows and enlarging, in ONNX Script. A size is a vector of one or two integers."""

from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op


@script()
def mask_shape(images: FLOAT) -> INT64:
    return op.Concat(op.Shape(images, end=1), [1], op.Shape(images, start=2), axis=0)


@script()
def divide_up(size: INT64, step: INT64) -> INT64:
    return op.Div(size + step - 1, step)


@script()
def count_to(stop: INT64) -> INT64:
    return op.Range(0, op.Squeeze(stop), 1)


@script()
def window_pixels(side: INT64, window: INT64, stride: INT64) -> INT64:
    """Each window's pixels, a row per window. The last is flush with the edge."""
    window = op.Min(window, side)
    starts = op.Min(count_to(divide_up(side - window, stride) + 1) * stride, side - window)
    return op.Unsqueeze(starts, [1]) + count_to(window)


@script()
def _covering(flags: FLOAT, side: INT64, window: INT64, stride: INT64, axis: int) -> FLOAT:
    """How many flagged windows cover each pixel: those that have begun less those that ended."""
    window = op.Min(window, side)
    pixels = count_to(side)
    ended = op.Max(pixels + stride - window, 0) / stride
    begun = op.Where(pixels < side - window, pixels / stride, divide_up(side - window, stride))
    dim = op.Constant(value_int=axis)
    through, before = op.CumSum(flags, dim), op.CumSum(flags, dim, exclusive=1)
    return op.Gather(through, begun, axis=axis) - op.Gather(before, ended, axis=axis)


@script()
def spread_windows(flags: FLOAT, images: FLOAT, window: INT64, stride: INT64) -> FLOAT:
    """1 on each pixel under a flagged window, and 0 elsewhere."""
    columns = _covering(flags, op.Shape(images, start=3), window, stride, axis=3)
    counts = _covering(columns, op.Shape(images, start=2, end=3), window, stride, axis=2)
    return op.Clip(counts, None, 1.0)


@script()
def enlarge(cells: FLOAT, step: INT64, images: FLOAT) -> FLOAT:
    """`cells` at `step` pixels each, over the whole of `images`."""
    padded = op.Pad(cells, [0, 0, 0, 0, 0, 0, 1, 1], mode="edge")
    scales = op.Cast(op.Concat([1, 1], step, step, axis=0), to=FLOAT.dtype)
    large = op.Resize(padded, None, scales, mode="linear")
    return op.Slice(large, [0, 0], op.Shape(images, start=2), [2, 3])
