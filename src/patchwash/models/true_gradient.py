"""Repairs for networks whose gradient is not that of their output."""

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class TrueGradient(TorchFunctionMode):
    """A context for a forward pass, whose values it leaves as they are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.detach:  # DETR's heirs detach queries and boxes, to steady training
            return args[0]
        output = func(*args, **(kwargs or {}))
        if func is functional.batch_norm and output.requires_grad and output.is_contiguous():
            # On a CPU, torch 2.14 scrambles a single image's gradient if it arrives transposed.
            output.register_hook(Tensor.contiguous)
        return output
