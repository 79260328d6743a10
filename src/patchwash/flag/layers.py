"""Look inside a user's model, and leave no hook on it."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patchwash.errors import PatchwashError
from patchwash.models.classifier import Classifier
from patchwash.models.frozen import frozen
from patchwash.models.logits import checked_logits
from patchwash.models.quick.search import in_own_precision

WEIGHTED = nn.Linear, nn.Conv2d


class Call(NamedTuple):
    name: str
    module: nn.Module
    given: Any
    returned: Any


class Tap(NamedTuple):
    module: nn.Module
    at_input: bool = False


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By the names in the user's own net, whether or not `load_classifier` has wrapped it."""
    layers = dict((model.net if isinstance(model, Classifier) else model).named_modules())
    return {name: each for name, each in layers.items() if not _is_compiled(each)}


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)  # it takes no hooks


def run(model: nn.Module, images: Tensor, tap: Tap | None = None) -> tuple[Tensor, Tensor]:
    """The model's answer in eval mode, and what passed the tap. Without one, the images."""
    passed = [images]

    def copy(module: nn.Module, given: tuple[Tensor, ...], returned: Tensor) -> None:
        value = given[0] if tap and tap.at_input else returned
        passed[0] = value.to(torch.float32, copy=True)  # the next layer may work in place

    with frozen(model), ExitStack() as hooks:
        if tap:
            hooks.enter_context(tap.module.register_forward_hook(copy))
        return checked_logits(in_own_precision(model)(images), len(images)), passed[0]


@torch.no_grad()
def trace(model: nn.Module, images: Tensor) -> list[Call]:
    """The layers that run, in the order in which they finish."""
    calls, layers = [], {module: name for name, module in named_layers(model).items()}

    def note(module: nn.Module, given: tuple[Any, ...], returned: Any) -> None:
        calls.append(Call(layers[module], module, given[0] if given else None, returned))

    with ExitStack() as hooks:
        for module in layers:
            hooks.enter_context(module.register_forward_hook(note))
        run(model, images)
    return calls


def weighted(calls: list[Call], count: int) -> list[Call]:
    """The linear and convolutional layers that saw a batch of `count` images."""
    found = [
        call
        for call in calls
        if isinstance(call.module, WEIGHTED) and call.given is not None and len(call.given) == count
    ]
    if not found:
        raise PatchwashError(
            "the model shows no Linear or Conv2d layer to look into, as ONNX and TorchScript "
            "models do not: use its PyTorch source, or the flags pca and blur"
        )
    return found


def as_maps(features: Tensor) -> Tensor:
    """N x C x H x W, from maps, a transformer's N x tokens x C, or vectors."""
    if features.ndim == 3:
        return features.mT[..., None]
    return features if features.ndim == 4 else features.flatten(1)[..., None, None]
