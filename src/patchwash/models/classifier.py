"""A network together with what it expects of its input."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from patchwash.data.preprocess import Preprocess
from patchwash.images import as_float, to_grey
from patchwash.models.hardware import device_of


class Classifier(nn.Module):
    """Images in [0, 1] to logits. With `fixed_size`, other sizes are resized to that one."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        net: nn.Module,
        *,
        name: str = "model",
        preprocess: Preprocess | None = None,
        class_names: list[str] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] = (1.0,),
        fixed_size: tuple[int, int] | None = None,
        channels: int | None = None,
        differentiable: bool = True,
    ) -> None:
        super().__init__()
        self.net = net
        self.name = name
        self.preprocess = preprocess
        self.class_names = class_names
        self.fixed_size = fixed_size
        self.channels = channels
        self.differentiable = differentiable
        self.normalises = mean is not None
        if mean is not None:
            scale = 1 / torch.tensor(std).view(-1, 1, 1)
            shift, device = -torch.tensor(mean).view(-1, 1, 1) * scale, device_of(net)
            self.register_buffer("scale", scale.to(device))
            self.register_buffer("shift", shift.to(device))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        images = _conform(images, self.fixed_size, self.channels)
        if self.normalises:
            images = torch.addcmul(self.shift, images, self.scale)
        return logits_of(self.net(images))


@fx.wrap
def _conform(images: Tensor, size: tuple[int, int] | None, channels: int | None) -> Tensor:
    if size and images.shape[-2:] != size:
        resized = functional.interpolate(as_float(images), size, mode="bilinear", antialias=True)
        images = resized.to(images.dtype)
    if channels == 1:
        return to_grey(images)
    return images.expand(-1, 3, -1, -1) if channels == 3 and images.shape[1] == 1 else images


@fx.wrap
def logits_of(output: Tensor) -> Tensor:
    """transformers' models return their logits inside an object."""
    return getattr(output, "logits", output)


def find_classifier(model: nn.Module) -> Classifier | None:
    """The model itself or the only Classifier in it, as in Sequential(cleaner, classifier)."""
    found = _outermost(model)
    return found.pop() if len(found) == 1 else None


def _outermost(model: nn.Module) -> set[Classifier]:
    if isinstance(model, Classifier):
        return {model}
    return {found for child in model.children() for found in _outermost(child)}
