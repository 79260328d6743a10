"""TVR's locator: Sharma, Munz and Narayan, "Assist Is Just as Important as the Goal" (2024)."""

import math
from numbers import Integral

import torch
from torch import Tensor

from patchwash.clean.locator import Locator
from patchwash.clean.windows import spread_windows, window_sums
from patchwash.errors import PatchwashError
from patchwash.images import white_level

BLOCKS_PER_SHORT_SIDE = 8
_VALUES_IN_CACHE = 400_000
EXACT_ROWS = 256  # this many 16-bit steps still add up exactly in float32
_SCORE_SCALE = 4  # a score of -1 lies a quarter under the fence


class TVRLocator(Locator):
    """Masks each block whose total variation, in any channel, is above Q3 + 1.5 IQR."""

    def __init__(self, block: int | None = None) -> None:
        super().__init__()
        if block is not None and (not isinstance(block, Integral) or block < 2):
            raise PatchwashError(f"block must be a whole number of at least 2 px, not {block!r}")
        self.block = block and int(block)

    def block_for(self, images: Tensor) -> int:
        return self.block or max(2, math.ceil(min(images.shape[2:]) / BLOCKS_PER_SHORT_SIDE))

    def surface(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each block's TV (N x C x rows x columns) and each channel's fence, in whole levels."""
        block = self.block_for(images)
        per_chunk = max(1, _VALUES_IN_CACHE // math.prod(images.shape[1:]))
        if len(images) > per_chunk and images.is_cpu:
            tv = torch.cat([_block_tv(chunk, block) for chunk in images.split(per_chunk)])
        else:
            tv = _block_tv(images, block)
        return tv, _fence(tv)

    def forward(self, images: Tensor) -> Tensor:
        tv, fence = self.surface(images.detach())
        block = self.block_for(images)
        return spread_windows((tv > fence).any(1, True), images.shape, block, block)

    def score(self, images: Tensor) -> Tensor:
        tv, fence = self.surface(images)
        block = self.block_for(images)
        # One 8-bit level per pixel keeps the ratio finite on flat pictures.
        floor = block * block * count_levels(images.dtype) / 255
        excess = (_SCORE_SCALE * (tv - fence) / (fence + floor)).amax(1, True)
        return spread_windows(excess.float(), images.shape, block, block)


def count_levels(dtype: torch.dtype) -> int:
    """The integer grid that TV is measured on. Whole numbers add exactly, so ties stay ties."""
    if not dtype.is_floating_point:
        return white_level(dtype)
    return 65535 if dtype.itemsize >= 4 else 255


def _as_levels(images: Tensor) -> Tensor:
    levels = images.float()
    if images.is_floating_point():
        levels = levels * count_levels(images.dtype)
        levels.detach().round_()  # gradients pass straight through the rounding
    return levels


def _block_tv(images: Tensor, block: int) -> Tensor:
    height, width = images.shape[2:]
    tall, wide = min(block, height), min(block, width)
    leftover = height % tall
    steps = _column_steps(images[:, :, : height - leftover].unflatten(2, (-1, tall)))
    if leftover:
        flush = _column_steps(images[:, :, None, -tall:])
        steps = (torch.cat([steps[0], flush[0]], 2), torch.cat([steps[1], flush[1]], 2))
    down, across = steps
    tv = window_sums(down, 3, wide, wide)
    return tv + window_sums(across, 3, wide - 1, wide) if wide > 1 else tv


def _column_steps(bands: Tensor) -> tuple[Tensor, Tensor]:
    """Sum |dy| and |dx| down each column of N x C x bands x rows x W, a few rows at a time."""
    tall = bands.shape[3]
    rows = min(max(_VALUES_IN_CACHE * tall // max(1, bands.numel()), 8), EXACT_ROWS)
    for top in range(0, tall, rows):
        strip = _as_levels(bands[:, :, :, top : top + rows + 1])
        dy = strip.diff(dim=3).abs_().sum(3)
        dx = strip[:, :, :, :rows].diff(dim=4).abs_().sum(3)
        if top == 0:
            down, across = dy.double(), dx.double()
        else:
            down += dy
            across += dx
    return down, across


def _fence(tv: Tensor) -> Tensor:
    ranked = tv.flatten(2).sort(2).values
    last = ranked.shape[2] - 1
    # Q3 + 1.5 (Q3 - Q1), with linearly interpolated quartiles, as one weighted sum of four ranks.
    ranks, weights = [], []
    for quarter, factor in ((1, -1.5), (3, 2.5)):
        rank, rest = divmod(quarter * last, 4)
        ranks += [rank, min(rank + 1, last)]
        weights += [factor * (1 - rest / 4), factor * rest / 4]
    return (ranked[:, :, ranks] @ ranked.new_tensor(weights))[:, :, None, None]
