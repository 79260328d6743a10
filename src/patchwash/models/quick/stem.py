"""A quicker input gradient for a network's first, strided convolution.

CPU kernels work on 16 channels at once, so the gradient for three is mostly padding. Computing
all phases of the stride as channels of one plain convolution fills those lanes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def speed_up_stems(model: nn.Module) -> None:
    """In place, on a frozen copy that already has its final type."""
    for name, conv in list(model.named_modules()):
        if (
            name
            and type(conv) is nn.Conv2d
            and conv.in_channels <= 3
            and conv.weight.is_cpu
            and (conv.stride, conv.dilation, conv.groups) == ((2, 2), (1, 1), 1)
            and conv.padding_mode == "zeros"
            and len({*conv.kernel_size}) == len({*conv.padding}) == 1
        ):
            model.set_submodule(name, _Stem(conv))


class _Stem(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        padding, kernel = int(conv.padding[0]), conv.kernel_size[0]
        front = padding % 2
        taps = (front + kernel + 1) // 2
        weight = functional.pad(conv.weight, (front, 2 * taps - kernel - front) * 2)
        phases = functional.pixel_unshuffle(weight, 2).transpose(0, 1).flip(2, 3)
        self.phases = phases.contiguous(memory_format=torch.channels_last)
        self.offset = (padding + 1) // 2 + 1

    def forward(self, images: Tensor) -> Tensor:
        return _Convolve.apply(images, self)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, stem: _Stem) -> Tensor:
        context.stem, context.size = stem, images.shape[2:]
        return stem.conv(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        stem, (height, width) = context.stem, context.size
        phases = functional.conv2d(gradient, stem.phases, padding=stem.phases.shape[2])
        whole, start = functional.pixel_shuffle(phases, 2), 2 * stem.offset
        return whole[:, :, start : start + height, start : start + width], None
