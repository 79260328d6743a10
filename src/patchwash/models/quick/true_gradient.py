"""Repairs for networks whose gradient is not that of their output."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class NothingDetached(TorchFunctionMode):
    """A context for a forward pass. DETR's heirs detach queries and boxes, to steady training."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.detach else func(*args, **(kwargs or {}))


def mend_batch_norms(images: Tensor, *outputs: Tensor | None) -> None:
    """On a CPU, torch 2.14's BatchNorm scrambles one image's gradient if it arrives transposed.

    It does so wherever a normalised map becomes tokens, as in LeViT and RT-DETR.
    """
    if len(images) != 1 or not images.is_cpu:
        return
    waiting: list[Any] = [each.grad_fn for each in outputs if each is not None]
    seen = {None, images.grad_fn}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            if "BatchNorm" in node.name():
                node.register_prehook(_in_order)


def _in_order(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(
        each if each is None or each.stride(0) == each.numel() else each.contiguous()
        for each in gradients
    )
