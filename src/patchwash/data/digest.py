"""Fingerprints, by which a resumed run knows that it is the same run."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def digest(*parts: Any) -> str:
    """A fingerprint of tensors, modules (their layout, settings and weights) and plain values."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, nn.Module):
            settings = [
                (type(module).__qualname__, key, value)
                for module in part.modules()
                for key, value in vars(module).items()
                if isinstance(value, int | float | str) and key != "training"
            ]
            part = digest(settings, *part.state_dict().values())
        if isinstance(part, Tensor):
            flat = part.detach().cpu().contiguous()  # one element may still have any stride
            state.update(flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()[:32]


def seed_from(*parts: Any) -> int:
    return int(digest(*parts)[:7], 16)


def hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
