"""A cleaner's locator and filler, joined into one self-contained ONNX model."""

from copy import deepcopy

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import FLOAT, OnnxFunction, script
from onnxscript import opset18 as op

from patchwash.clean.cleaner import Cleaner
from patchwash.clean.learned import LearnedLocator
from patchwash.clean.lgs import LGSLocator
from patchwash.clean.locator import Locator
from patchwash.clean.tvr import TVRLocator
from patchwash.errors import PatchwashError
from patchwash.export.fillers import whole_fill
from patchwash.export.learned import learned_mask
from patchwash.export.lgs import lgs_mask
from patchwash.export.tracer import Tracer
from patchwash.export.tvr import tvr_mask
from patchwash.version import __version__

_FORMAT_VERSION = 1


def to_onnx(cleaner: Cleaner) -> onnx.ModelProto:
    """From `images` (float32, N x 3 x H x W) to `cleaned` and `mask`, for any N, H and W."""
    cleaner, tracer = deepcopy(cleaner).cpu().float(), Tracer()
    locate, fill = _mask(cleaner.locator, tracer), whole_fill(cleaner.filler, tracer)

    @script()
    def clean(images: FLOAT) -> tuple[FLOAT, FLOAT]:
        mask = locate(images)
        if op.ReduceMax(mask, keepdims=0) > 0:
            cleaned = (1 - mask) * images + mask * fill(images, mask)
        else:
            cleaned = images
        return cleaned, mask

    model = ir.from_proto(clean.to_model_proto())
    tracer.link(model)
    ends = (*model.graph.inputs, *model.graph.outputs)
    for value, name, channels in zip(ends, ("images", "cleaned", "mask"), (3, 3, 1), strict=True):
        value.name, value.shape = name, ir.Shape(["batch", channels, "height", "width"])
    passes.NameFixPass()(model)
    _name_casts(model)
    passes.ClearMetadataAndDocStringPass()(model)  # they hold stack traces, with local paths
    model.producer_name, model.producer_version = "patchwash", __version__
    model.metadata_props.update(format_version=str(_FORMAT_VERSION), method=cleaner.method)
    return ir.to_proto(model)


def _name_casts(model: ir.Model) -> None:
    """Each number in a script comes with a CastLike, which ONNX Runtime would warn about."""
    passes.ShapeInferencePass()(model)
    for node in model.graph.all_nodes():
        if node.op_type == "CastLike" and (dtype := node.outputs[0].dtype):
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", dtype)
            node.resize_inputs(1)


def _mask(locator: Locator, tracer: Tracer) -> OnnxFunction:
    if isinstance(locator, LearnedLocator):
        return learned_mask(locator, tracer)
    if isinstance(locator, TVRLocator):
        return tvr_mask(locator)
    if isinstance(locator, LGSLocator):
        return lgs_mask
    raise PatchwashError(f"the locator {type(locator).__name__} cannot be exported")
