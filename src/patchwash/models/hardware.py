"""Where a model runs, and what that hardware computes quickly."""

from itertools import chain

import torch
from torch import Tensor, nn


def device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def weight_of(model: nn.Module, default: Tensor) -> Tensor:
    """A tensor of the type and device that the model computes in, for `images.to(...)`."""
    tensors = chain(model.parameters(), model.buffers())
    return next((each for each in tensors if each.is_floating_point()), default)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs natively. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(k) for k in ("avx512_bf16", "amx_bf16"))
