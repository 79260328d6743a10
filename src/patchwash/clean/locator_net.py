"""The network of the learned locator."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

CELL = 4  #: pixels per output cell
STRIDE = 32  #: of the coarsest features; tiles must start on multiples of it
REACH = 160  #: no output depends on a pixel further away


class _Normalised(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        if self.training or len(self) == 1:
            return super().forward(features)
        # Fixed statistics scale the kernel instead of its output: far less work to train through.
        conv, norm = cast(tuple[nn.Conv2d, Any], tuple(self))
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight, bias = conv.weight * gain.view(-1, 1, 1, 1), norm.bias - norm.running_mean * gain
        return functional.conv2d(features, weight, bias, conv.stride, conv.padding)


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return _Normalised(conv, nn.BatchNorm2d(outputs, momentum=0.02))


class LocatorNet(nn.Module):
    """A small U-Net: RGB in [0, 1] to two logits per cell.

    The first draws on wide context. The second sees only 31 px, so it can veto a mask that a
    patch further away has talked the first into.

    Nearly all of its work is dense convolutions at an eighth of the resolution or less, which a
    CPU runs close to its peak rate.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stem = _conv(3, 32, 7, CELL)
        self.down = nn.ModuleList(_conv(a, b, 3, 2) for a, b in ((32, 48), (48, 96), (96, 128)))
        self.refine = nn.ModuleList(_conv(width, width) for width in (48, 96, 128))
        self.context = _conv(128, 128)
        self.up = nn.ModuleList(_conv(a, b, 1) for a, b in ((128, 96), (96, 48)))
        self.merge = _conv(48, 48)
        self.head = nn.Conv2d(48, 4, 1)
        self.near = _conv(48, 48, 1)
        self.near_head = nn.Conv2d(48, 4, 1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images).relu_()
        cells = features.shape[2:]
        skips = []
        for down, refine in zip(self.down, self.refine, strict=True):
            features = down(features).relu_()
            features = refine(features).add_(features).relu_()
            skips.append(features)
        features = self.context(features).add_(features).relu_()
        for up, skip in zip(self.up, skips[-2::-1], strict=True):
            doubled = functional.interpolate(up(features), scale_factor=2)
            features = (skip + doubled[:, :, : skip.shape[2], : skip.shape[3]]).relu_()
        wide, near = self.merge(features).relu_(), self.near(skips[0]).relu_()
        logits = functional.pixel_shuffle(torch.cat([self.head(wide), self.near_head(near)], 1), 2)
        return logits[:, :, : cells[0], : cells[1]]

    def snapshot(self) -> "LocatorNet":
        """A copy of a net in training, whose stem's weight may be computed from another."""
        weights = self.state_dict()
        weights["stem.0.weight"] = self.stem[0].weight
        with torch.device("meta"):
            twin = LocatorNet()
        copies = {name: weights[name].detach().clone() for name in twin.state_dict()}
        twin.load_state_dict(copies, assign=True)
        return twin

    def for_inference(self) -> "LocatorNet":
        """Fold each BatchNorm into its convolution and freeze, in place."""
        for block in [each for each in self.eval().modules() if isinstance(each, nn.Sequential)]:
            block[0] = fuse_conv_bn_eval(*block)
            del block[1]
        return self.requires_grad_(False).to(memory_format=torch.channels_last)
