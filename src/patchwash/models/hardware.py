"""What this machine computes quickly."""

import torch


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs natively. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(k) for k in ("avx512_bf16", "amx_bf16"))
