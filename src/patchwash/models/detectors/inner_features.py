"""A detector's backbone, stopped part of the way through."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from torch import Tensor, nn

_STRIDE = 16


class _Reached(Exception):
    """Ends a pass early."""


def inner_features(
    convolutions: Sequence[nn.Conv2d], run: Callable[[], object]
) -> tuple[int, Tensor] | None:
    """The short side that a network sees in `run`, and its last map at a sixteenth of that.

    That is what its next strided convolution reads. A network without one gives None.
    """
    read: list[Tensor] = []

    def watch(conv: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        read.append(inputs[0])
        if conv.stride == (2, 2) and _side(read[-1]) <= -(-_side(read[0]) // _STRIDE):
            raise _Reached

    with ExitStack() as hooks:
        for conv in convolutions:
            hooks.enter_context(conv.register_forward_pre_hook(watch))
        try:
            run()
        except _Reached:
            return _side(read[0]), read[-1]
    return None


def _side(maps: Tensor) -> int:
    return min(maps.shape[2:])
