"""The small detector's network: a timm backbone, a light neck and one grid of predictions."""

from typing import Any, cast

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

_COARSE, _FINE = 96, 64  # the neck's channels
_FIRST_OBJECT_LOGIT = -4.0  # most cells are empty


def _block(inputs: int, outputs: int, kernel: int = 3, dilation: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, 1, dilation * (kernel // 2), dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class GridNet(nn.Module):
    """RGB images to each cell's 4 box values, objectness and classes, and the deepest map."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: str, class_count: int, pretrained: bool = False) -> None:
        super().__init__()
        self.backbone = timm.create_model(backbone, pretrained=pretrained, features_only=True)
        about = cast(Any, self.backbone)  # timm adds attributes that nn.Module's type lacks
        config = about.pretrained_cfg
        self.architecture = config["architecture"]
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name])[:, None, None])
        *_, fine, coarse = about.feature_info.channels()
        self.stride = about.feature_info.reduction()[-2]
        self.narrow = _block(coarse, _COARSE, 1)
        # The dilation lets a cell at the waist see both head and feet.
        self.context = nn.Sequential(_block(_COARSE, _COARSE), _block(_COARSE, _COARSE, 3, 2))
        self.merge = nn.Sequential(_block(_COARSE + fine, _FINE, 1), _block(_FINE, _FINE))
        self.box_head = nn.Sequential(_block(_FINE, _FINE), nn.Conv2d(_FINE, 4, 1))
        self.object_head = nn.Conv2d(_FINE, 1, 1)
        self.class_head = nn.Sequential(_block(_FINE, _FINE, 1), nn.Conv2d(_FINE, class_count, 1))
        nn.init.constant_(self.object_head.get_parameter("bias"), _FIRST_OBJECT_LOGIT)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.backbone((images - self.mean) / self.std)
        fine, deepest = maps[-2], maps[-1]
        coarse = self.narrow(deepest)
        coarse = functional.interpolate(coarse + self.context(coarse), fine.shape[2:])
        merged = self.merge(torch.cat([coarse, fine], 1))
        heads = self.box_head(merged), self.object_head(merged), self.class_head(merged)
        return torch.cat(heads, 1), deepest
