"""Sliding windows along one axis, with a last window flush with the edge so that none is missed."""

from functools import lru_cache

import torch
from torch import Tensor


def window_starts(size: int, window: int, stride: int) -> list[int]:
    return [*range(0, size - window, stride), size - window]


def window_sums(values: Tensor, dim: int, window: int, stride: int) -> Tensor:
    size = values.shape[dim]
    sums = values.unfold(dim, window, stride).sum(-1)
    if (size - window) % stride == 0:
        return sums
    return torch.cat([sums, values.narrow(dim, size - window, window).sum(dim, True)], dim)


def spread_windows(values: Tensor, size: tuple[int, ...], window: int, stride: int) -> Tensor:
    """Give each pixel the largest value among the square windows that cover it."""
    runs = []
    for dim in (-2, -1):
        side = size[dim]
        covering, run_of_pixel = _coverage(side, min(window, side), stride, values.device)
        if len(covering) > 1:
            values = torch.stack([values.index_select(dim, each) for each in covering]).amax(0)
        runs.append(run_of_pixel)
    return values.index_select(-1, runs[1]).index_select(-2, runs[0])


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # cached indices may later be saved for a backward pass
def _coverage(size: int, window: int, stride: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The windows over each run of pixels that share them, and each pixel's run."""
    starts = torch.tensor(window_starts(size, window, stride), device=device)
    pixels = torch.arange(size, device=device)
    run_starts = torch.cat([starts, starts + window]).unique()[:-1]
    first = torch.searchsorted(starts + window, run_starts, right=True)
    last = torch.searchsorted(starts, run_starts, right=True) - 1
    depth = torch.arange(int((last - first).max()) + 1, device=device)
    covering = torch.minimum(first + depth[:, None], last)
    return covering, torch.searchsorted(run_starts, pixels, right=True) - 1
