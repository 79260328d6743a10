"""The learned locator in ONNX: two loops over the pyramid, around traced PyTorch."""

import torch
from onnxscript import BOOL, FLOAT, OnnxFunction, script
from onnxscript import opset18 as op
from torch import Tensor

from patchwash.clean.learned import ENLARGED_SIDE, LAST_LEVEL_SIDE, LearnedLocator, level_evidence
from patchwash.clean.locator_net import CELL
from patchwash.export.grids import divide_up, enlarge, mask_shape
from patchwash.export.tracer import Tracer

_NO_SCORE = -1e30  # above the coarsest level; an infinity would interpolate to NaN
_DOUBLED, _SAME = [1.0, 1.0, 2.0, 2.0], [1.0, 1.0, 1.0, 1.0]
_ABOVE_STEPS = [1, 1, 2 * CELL, 2 * CELL]


def learned_mask(locator: LearnedLocator, tracer: Tracer) -> OnnxFunction:
    def either_evidence(logits: Tensor, finest: Tensor) -> list[Tensor]:
        pairs = zip(level_evidence(logits, True), level_evidence(logits, False), strict=True)
        return [torch.where(finest, *pair) for pair in pairs]

    net = tracer.trace(locator, locator.net.forward, torch.zeros(2, 3, 150, 211))
    evidence = tracer.trace(locator, either_evidence, torch.zeros(2, 2, 38, 53), torch.tensor(True))
    sizes = (37, 53), (37, 53), (19, 27)
    level_score = tracer.trace(
        locator, locator.level_score, *(torch.zeros(2, 1, *size) for size in sizes)
    )

    @script()
    def locate(images: FLOAT) -> FLOAT:
        level, all_cells, all_cores = images, op.SequenceEmpty(), op.SequenceEmpty()
        more = op.Cast(1, to=BOOL.dtype)
        while more:
            short_side = op.ReduceMin(op.Shape(level, start=2), keepdims=0)
            tiny = short_side <= ENLARGED_SIDE
            logits = net(op.Resize(level, None, op.Where(tiny, _DOUBLED, _SAME), mode="linear"))
            if tiny:
                logits = op.AveragePool(logits, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
            cells, core = evidence(logits, op.SequenceLength(all_cells) == 0)
            all_cells = op.SequenceInsert(all_cells, cells, 0)
            all_cores = op.SequenceInsert(all_cores, core, 0)
            more = short_side > LAST_LEVEL_SIDE
            if more:
                level = op.AveragePool(level, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
        score = op.Expand(_NO_SCORE, divide_up(mask_shape(level), _ABOVE_STEPS))
        for index in range(op.SequenceLength(all_cells)):
            score = level_score(
                op.SequenceAt(all_cells, index), op.SequenceAt(all_cores, index), score
            )
        if op.ReduceMax(score, keepdims=0) > 0:
            mask = op.Cast(enlarge(score, op.Reshape(CELL, [1]), images) > 0, to=FLOAT.dtype)
        else:
            mask = op.ConstantOfShape(mask_shape(images))
        return mask

    return locate
