"""A quicker stand-in for a model, to search with. Results are judged on the model itself."""

import copy
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.errors import PatchwashError
from patchwash.models.hardware import has_fast_bfloat16, weight_of
from patchwash.models.quick.fold import fold_batch_norm
from patchwash.models.quick.stem import speed_up_stems
from patchwash.models.quick.true_gradient import mend_batch_norms

Forward = Callable[[Tensor], Tensor]
Model = TypeVar("Model", bound=nn.Module)

_LEAST_AGREEMENT = 0.8  # cosine between the stand-in's gradient and the model's
_LEAST_WEIGHTS = 20_000  # a smaller model gains no speed from bfloat16, and loses close cases


def in_own_precision(model: nn.Module) -> Forward:
    """The model, taking images of any float type and giving at least single precision."""

    def forward(images: Tensor) -> Tensor:
        copied = images.to(weight_of(model, images).dtype, copy=True)  # the model may work in place
        try:
            output = model(copied)
        except RuntimeError:
            if not images.requires_grad:
                raise
            with torch.no_grad():  # as NumPy code does, it refuses to be differentiated
                return forward(images.detach())
        if not isinstance(output, Tensor):
            name = type(model).__name__
            raise PatchwashError(f"{name} must return a tensor, not {type(output).__name__}")
        mend_batch_norms(images, output)
        return output.to(torch.promote_types(output.dtype, torch.float32))

    return forward


def search_copy(model: nn.Module, sample: Tensor, bfloat16: bool = True) -> Forward:
    """The quickest copy whose gradient on `sample` agrees with the model's, or else the model."""
    exact = in_own_precision(model)
    bfloat16 = bfloat16 and sum(each.numel() for each in model.parameters()) >= _LEAST_WEIGHTS
    try:
        expected = probe_gradient(exact, sample)
        for candidate in _copies(model, bfloat16 and gains_from_bfloat16(model, sample.device)):
            if agrees(candidate, sample, expected):
                return candidate
    except Exception:  # models may refuse to be copied or have no gradient, in any way
        pass
    return exact


def gains_from_bfloat16(model: nn.Module, device: torch.device) -> bool:
    """A CPU has no quick bfloat16 gradient for a strided depthwise convolution."""
    convolutions = (each for each in model.modules() if isinstance(each, nn.Conv2d))
    depthwise = (1 < c.groups == c.in_channels and max(c.stride) > 1 for c in convolutions)
    return has_fast_bfloat16(device) and not (device.type == "cpu" and any(depthwise))


def _copies(model: nn.Module, bfloat16: bool) -> Iterator[Forward]:
    folded = fold_batch_norm(model)
    if bfloat16:
        yield _laid_out(copy.deepcopy(folded), torch.bfloat16)
    yield _laid_out(folded, torch.float32)


def lay_out(model: Model, dtype: torch.dtype) -> Model:
    """In place, on a frozen copy: the type, layout and stem that run quickest."""
    model.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    speed_up_stems(model)
    return model


def _laid_out(model: nn.Module, dtype: torch.dtype) -> Forward:
    lay_out(model, dtype)
    return lambda images: model(
        images.to(dtype, memory_format=torch.channels_last, copy=True)
    ).float()


def agrees(candidate: Forward, sample: Tensor, expected: Tensor) -> bool:
    try:
        gradient = probe_gradient(candidate, sample)
    except RuntimeError:  # an operation without this type or layout
        return False
    return bool(functional.cosine_similarity(gradient, expected, 0, 1e-30) > _LEAST_AGREEMENT)


@torch.enable_grad()
def probe_gradient(forward: Forward, sample: Tensor) -> Tensor:
    images = sample.detach().clone().requires_grad_()
    output = forward(images)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad(output, images, direction.to(output))[0].flatten().double()
