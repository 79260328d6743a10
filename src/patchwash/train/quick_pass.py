"""A model's forward pass, set up for the quickest backward pass on this hardware."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from patchwash.models.hardware import has_fast_bfloat16
from patchwash.models.logits import checked_logits
from patchwash.models.quick.true_gradient import mend_batch_norms


def quick_logits(model: nn.Module, images: Tensor) -> Tensor:
    """The model's logits in at least single precision, computed in bfloat16 where that is fast."""
    with ExitStack() as stack:
        if has_fast_bfloat16(images.device):
            stack.enter_context(torch.autocast(images.device.type, torch.bfloat16))
        if images.is_cpu:
            stack.enter_context(_QuickGradients())
        logits = checked_logits(model(images), len(images))
    mend_batch_norms(images, logits)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _QuickGradients(TorchFunctionMode):
    """Replaces two CPU kernels that take half of a small net's gradient. Results are the same."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.relu:
            return _Relu.apply(args[0], kwargs["inplace"])
        if function is torch.conv2d and len(args) == 7 and _is_frozen_stem(*args):
            return _Stem.apply(*args)
        return function(*args, **kwargs)


class _Relu(torch.autograd.Function):
    """torch's backward kernel branches on each value, and is slower still after a Flatten."""

    @staticmethod
    def forward(context: Any, values: Tensor, in_place: bool) -> Tensor:
        if in_place:
            context.mark_dirty(values)
        output = functional.relu(values, in_place)
        context.save_for_backward(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0].sign().mul_(gradient), None


def _is_frozen_stem(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> bool:
    _, padding, _, groups = settings
    learns = weight.requires_grad or (bias is not None and bias.requires_grad)
    plain = images.ndim == 4 and groups == 1 and not isinstance(padding, str)
    return plain and weight.shape[1] <= 3 and not learns


class _Stem(torch.autograd.Function):
    """A convolution of few channels, whose input gradient torch would pad to 8 or 16 of them.

    Unlike `models.quick.stem`, it prepares nothing from weights that change at every step, and
    it is the quicker of the two on grey images.
    """

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        _, stride, padding, dilation, _ = rest
        context.layout = images.shape[2:], weight.shape[2:], dilation, padding, stride
        context.save_for_backward(weight)
        return torch.conv2d(images, weight, *rest)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = context.saved_tensors
        columns = weight.flatten(1).T @ gradient.flatten(2).to(weight.dtype)
        return functional.fold(columns, *context.layout), *[None] * 6
