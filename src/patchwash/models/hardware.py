"""Where a model runs, and what that hardware computes quickly."""

import os
from itertools import chain

import torch
from torch import Tensor, nn

from patchwash.errors import PatchwashError


def pick_device(name: str = "auto") -> torch.device:
    """The device that a user named. "auto" is a CUDA GPU if there is one, and else the CPU."""
    name = name.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":  # torchrun starts one process for each GPU
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        raise PatchwashError(
            f"cannot use the device {name!r}: this machine has {', '.join(['cpu', *gpus])}"
        ) from error
    return probe.device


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
