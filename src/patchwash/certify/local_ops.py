"""The steps of a traced model whose output at a position needs only a window of their input."""

import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from patchwash.models import classifier

_ONEDNN = torch.ops.mkldnn
# Exact types, since a subclass may do anything.
_POINTWISE = {
    *(nn.Identity, nn.Dropout, nn.Dropout2d, nn.Sigmoid, nn.Tanh),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish),
    *(torch.relu, F.relu, F.relu6, F.gelu, F.silu, "relu"),
    *(operator.add, operator.sub, operator.mul, operator.truediv, torch.add, torch.addcmul),
    "contiguous",
}


def is_skipped(node: fx.Node, source: Tensor, output: Tensor) -> bool:
    """`Classifier` resizes in an untraced step, which returns images that fit as they are."""
    return output is source and getattr(node.target, "__module__", "") == classifier.__name__


def is_pointwise(node: fx.Node, module: nn.Module | None) -> bool:
    if type(module) is nn.BatchNorm2d:
        return module.running_mean is not None
    if node.target is torch.cat:
        return bool(node.kwargs.get("dim", node.args[-1]) == 1)
    return (node.target if module is None else type(module)) in _POINTWISE


def window_op(module: nn.Module | None) -> tuple[Callable[[Tensor], Tensor], float] | None:
    """The module as a map from R windows, R x K x C, to R x C' features, and its padding value."""
    if type(module) is nn.MaxPool2d and not module.ceil_mode and not module.return_indices:
        return lambda windows: windows.amax(1), -torch.inf
    if not _is_plain_conv(module) or module.groups > 1:
        return None
    weight, bias = module.weight.permute(0, 2, 3, 1).flatten(1).contiguous(), module.bias
    if not torch.backends.mkldnn.is_available():
        return lambda windows: F.linear(windows.flatten(1), weight, bias), 0.0
    # Packed once for oneDNN, the product runs twice as fast as F.linear on AMD processors.
    packed = _ONEDNN._reorder_linear_weight(weight, 256)
    return lambda x: _ONEDNN._linear_pointwise(x.flatten(1), packed, bias, "none", [], ""), 0.0


def packed_conv(module: nn.Module | None, sample: Tensor) -> Callable[[Tensor], Tensor] | None:
    """The convolution with its weights laid out once, where torch would do so at every call."""
    if not _is_plain_conv(module) or not torch.backends.mkldnn.is_available():
        return None
    layout = module.padding, module.stride, module.dilation, module.groups
    weight = _ONEDNN._reorder_convolution_weight(module.weight, *layout, [16, *sample.shape[1:]])
    return lambda x: _ONEDNN._convolution_pointwise(x, weight, module.bias, *layout, "none", [], "")


def _is_plain_conv(module: nn.Module | None) -> TypeGuard[nn.Conv2d]:
    return (
        type(module) is nn.Conv2d
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def window_positions(module: Any, height: int, width: int) -> Tensor:
    """For each output position, its K input positions. They count from 1, and 0 is padding."""
    positions = torch.arange(1, height * width + 1, dtype=torch.float64).view(1, height, width)
    windows = F.unfold(
        positions, module.kernel_size, module.dilation, module.padding, module.stride
    )
    return windows.T.long().contiguous()
