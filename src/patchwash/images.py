"""The image convention: a float tensor, N x C x H x W, in [0, 1]."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from patchwash.errors import PatchwashError

_RANGE_SLACK = 1e-3
LUMA = (0.299, 0.587, 0.114)
PIXELS_PER_THREAD = 4 * 224 * 224  # more is slower per image: activations leave the cache
_GPU_PIXELS = 64 * 224 * 224
_GPU_IMAGES = 512  # nets for small images keep their resolution, and need more memory per pixel


def check_images(images: Tensor) -> None:
    """Refuse anything but a batch of grey or RGB images, naming the likely mix-up."""
    if not isinstance(images, Tensor):
        raise PatchwashError(
            f"images must be a float tensor in [0, 1], not {type(images).__name__}: "
            "convert with torchvision's ToTensor first"
        )
    if not images.is_floating_point():
        raise PatchwashError(
            f"images must be float in [0, 1], not {images.dtype}: divide 0..255 values by 255"
        )
    shape = tuple(images.shape)
    if images.ndim != 4:
        raise PatchwashError(f"images must be N x C x H x W, not {shape}")
    if shape[1] not in (1, 3):
        if shape[3] in (1, 3, 4):
            raise PatchwashError(
                f"images of shape {shape} look channels-last (N x H x W x C): "
                "permute them to N x C x H x W"
            )
        raise PatchwashError(f"images must have 1 or 3 channels (N x C x H x W), not {shape}")
    if 0 in shape[2:]:
        raise PatchwashError(f"images of shape {shape} have no pixels")
    if len(images):
        _check_range(images.detach())


def _check_range(images: Tensor) -> None:
    low, high = images.amin().item(), images.amax().item()
    slack = max(_RANGE_SLACK, torch.finfo(images.dtype).eps)
    if low >= -slack and high <= 1 + slack:
        return
    if not images.isfinite().all():
        raise PatchwashError("images hold NaN or infinite pixels")
    if low >= 0 and high > 2:
        advice = "they look like 0..255 values, so divide by 255"
    elif low < -0.5 or high > 1.5:
        advice = "they look normalised, and normalisation belongs inside the model"
    else:
        advice = "clamp them if resizing overshot, and normalise inside the model"
    raise PatchwashError(f"images must lie in [0, 1] but span [{low:.3g}, {high:.3g}]: {advice}")


def pass_size(images: Tensor) -> int:
    """How many such images to send through a model at once."""
    pixels = images.shape[2:].numel()
    if images.is_cpu:
        return max(1, PIXELS_PER_THREAD * torch.get_num_threads() // pixels)
    return max(1, min(_GPU_PIXELS // pixels, _GPU_IMAGES))


def in_passes(function: Callable[..., Tensor], images: Tensor, *others: Tensor) -> Tensor:
    """`function(images, *others)`, for `pass_size` rows of each at a time."""
    if len(images) <= (size := pass_size(images)):
        return function(images, *others)
    return torch.cat([*map(function, *(each.split(size) for each in (images, *others)))])


def white_level(dtype: torch.dtype) -> int:
    """The value of white: 1 for floats, the largest integer for decoded 8 or 16-bit pixels."""
    return 1 if dtype.is_floating_point else torch.iinfo(dtype).max


def as_float(images: Tensor) -> Tensor:
    """Images or decoded pixels in [0, 1], in at least single precision."""
    if images.is_floating_point():
        return images.to(torch.promote_types(images.dtype, torch.float32))
    return _divided(images.float(), white_level(images.dtype))


def _divided(levels: Tensor, white: int) -> Tensor:
    """In place. Given a plain number, CUDA multiplies by its inverse, and the last bit differs."""
    return levels.div_(levels.new_full((), white))


def choose(mask: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """`torch.where`, also for 16-bit pixels, which PyTorch promises only to copy and convert."""
    if inside.dtype != torch.uint16:
        return torch.where(mask, inside, outside)
    return torch.where(mask, inside.view(torch.int16), outside.view(torch.int16)).view(torch.uint16)


def clip(images: Tensor) -> Tensor:
    """Clamp to [0, 1] but keep the gradient, so that a search can leave the ends again."""
    if not images.requires_grad:
        return images.clamp(0, 1)
    return images.detach().clamp(0, 1) + (images - images.detach())


def round_to_8_bits(images: Tensor) -> Tensor:
    """What saving as an 8-bit file and loading again would give."""
    return _divided((as_float(images).clamp(0, 1) * 255).round(), 255).to(images.dtype)


def to_grey(images: Tensor) -> Tensor:
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, -3)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def to_picture(image: Tensor) -> Image.Image:
    """One C x H x W image as 8-bit grey or RGB."""
    pixels = (as_float(image.detach()).clamp(0, 1) * 255).round().byte().permute(1, 2, 0)
    return Image.fromarray(pixels.squeeze(2).contiguous().cpu().numpy())
