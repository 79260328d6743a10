"""The fillers in ONNX. Each gives a fill of the images' own size."""

import torch
from onnxscript import DOUBLE, FLOAT, INT64, OnnxFunction, script
from onnxscript import opset18 as op
from onnxscript.values import Op

from patchwash.clean.fillers import KNOWN_SHARE, BlackFiller, Filler, PyramidFiller
from patchwash.clean.generator import GeneratorFiller
from patchwash.errors import PatchwashError
from patchwash.export.grids import divide_up, enlarge
from patchwash.export.tracer import Tracer


def whole_fill(filler: Filler, tracer: Tracer) -> OnnxFunction:
    if isinstance(filler, BlackFiller):
        return _black
    if isinstance(filler, PyramidFiller):
        return _at_working_side(_pyramid, filler.working_side)
    if not isinstance(filler, GeneratorFiller):
        raise PatchwashError(f"the filler {type(filler).__name__} cannot be exported")
    rough, holes = torch.zeros(2, 3, 150, 211), torch.zeros(2, 1, 150, 211, dtype=torch.bool)
    correct = tracer.trace(filler, filler.correct, rough, holes)

    @script(default_opset=op)
    def generate(images: FLOAT, holes: FLOAT) -> FLOAT:
        return correct(_pyramid(images, holes), holes > 0)

    return _at_working_side(generate, filler.working_side)


def _at_working_side(paint: Op, side: int) -> OnnxFunction:
    """Sample, paint and enlarge as `resurface` does, painting only images that have a mask."""

    @script()
    def fill(images: FLOAT, mask: FLOAT) -> FLOAT:
        size = op.Shape(images, start=2)
        ratio = op.Sqrt(op.Cast(op.ReduceProd(size), to=DOUBLE.dtype)) / side
        step = op.Max(op.Cast(op.Round(ratio), to=INT64.dtype), 1)
        first, steps = op.Min(step / 2, size - 1), op.Expand(step, [2])
        samples = op.Slice(images, first, size, [2, 3], steps)
        holes = op.Cast(op.Slice(mask, first, size, [2, 3], steps) > 0, to=FLOAT.dtype)
        hit = op.Squeeze(op.NonZero(op.ReduceMax(mask, [1, 2, 3], keepdims=0)), [0])
        painted = paint(op.Gather(samples, hit), op.Gather(holes, hit))
        whole = op.ScatterND(samples, op.Unsqueeze(hit, [1]), painted)
        if step > 1:
            whole = enlarge(whole, step, images)
        return whole

    return fill


@script()
def _black(images: FLOAT, mask: FLOAT) -> FLOAT:
    return op.ConstantOfShape(op.Shape(images))


@script()
def _pyramid(images: FLOAT, holes: FLOAT) -> FLOAT:
    level = op.Concat(images * (1 - holes), 1 - holes, axis=1)
    levels = op.SequenceEmpty()
    more = op.ReduceMax(op.Shape(level, start=2), keepdims=0) > 1
    while more:
        levels = op.SequenceInsert(levels, level, 0)
        half = divide_up(op.Shape(level), [1, 1, 2, 2])
        level = op.Resize(level, None, None, half, mode="linear", antialias=1, exclude_outside=1)
        more = op.ReduceMax(op.Shape(level, start=2), keepdims=0) > 1
    sums, known = op.Split(level, [3, 1], axis=1)
    fill = op.Where(known > 0, sums / op.Max(known, 1e-12), 0.5)
    for index in range(op.SequenceLength(levels)):
        sums, known = op.Split(op.SequenceAt(levels, index), [3, 1], axis=1)
        coarse = op.Resize(fill, None, None, op.Shape(sums), mode="linear")
        colour = sums / op.Clip(known, 1e-12)
        fill = coarse + (colour - coarse) * op.Clip(known / KNOWN_SHARE, None, 1.0)
    return fill
