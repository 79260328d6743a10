"""LGS's soft mask in ONNX."""

from onnxscript import FLOAT, script
from onnxscript import opset18 as op

from patchwash.clean.lgs import STRENGTH, STRIDE, THRESHOLD, WINDOW
from patchwash.export.grids import spread_windows, window_pixels
from patchwash.images import LUMA

_RED, _GREEN, _BLUE = LUMA


@script()
def _normalised_gradient(images: FLOAT) -> FLOAT:
    red, green, blue = op.Split(images, axis=1, num_outputs=3)
    grey = red * _RED + green * _GREEN + blue * _BLUE
    dx = op.Pad(grey, [0, 0, 0, 0, 0, 0, 0, 1], mode="edge")[:, :, :, 1:] - grey
    dy = op.Pad(grey, [0, 0, 0, 0, 0, 0, 1, 0], mode="edge")[:, :, 1:] - grey
    magnitude = op.Sqrt(dx * dx + dy * dy)
    low, high = op.ReduceMin(magnitude, [2, 3]), op.ReduceMax(magnitude, [2, 3])
    return (magnitude - low) / op.Max(high - low, 1e-12)


@script()
def lgs_mask(images: FLOAT) -> FLOAT:
    gradient = _normalised_gradient(images)
    rows = window_pixels(op.Shape(images, start=2, end=3), WINDOW, STRIDE)
    columns = window_pixels(op.Shape(images, start=3), WINDOW, STRIDE)
    means = op.ReduceMean(op.Gather(gradient, rows, axis=2), [3], keepdims=0)
    means = op.ReduceMean(op.Gather(means, columns, axis=3), [4], keepdims=0)
    kept = spread_windows(op.Cast(means > THRESHOLD, to=FLOAT.dtype), images, WINDOW, STRIDE)
    return op.Clip(kept * gradient * STRENGTH, None, 1.0)
