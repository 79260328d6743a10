"""A model's logits for masked images, by the fastest way that decides as the model itself does."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, fx, nn

from patchwash.certify.masks import MaskSet, paint
from patchwash.certify.reuse import SharedFeatures
from patchwash.certify.rounding import Rounding
from patchwash.certify.running import run_model
from patchwash.models.quick.fold import fold_batch_norm

# Both are shares of the largest logit. Rounding in float32 is about 1e-6 of it.
_AGREEMENT = 1e-4
_NEAR_TIE = 2e-3
_COARSE_TIE = 16  # units of rounding, where that is more
# Mask pixels in a grid. Below, sharing costs more than it saves; above, its tables outgrow memory.
_SHARING_RANGE = range(2**17, 2**23)


def agree(logits: Tensor, expected: Tensor) -> bool:
    slack = _AGREEMENT * float(expected.nan_to_num(0, 0, 0).abs().max())
    return logits.shape == expected.shape and logits.allclose(expected, 0, slack, equal_nan=True)


class MaskedPasses:
    """`load` an image, then call with sets of up to `depth` masks, inside `as_certified`.

    A masked image must get the same vote under attack as when it was certified, yet rounding
    depends on the batch around it. So the real model redoes each near tie in a batch of one.
    """

    def __init__(self, model: nn.Module, grid: Tensor, color: Tensor, depth: int) -> None:
        self._model, self._grid, self._color = model, grid, color
        self._shared: SharedFeatures | None = None
        self._near_tie = max(_NEAR_TIE, _COARSE_TIE * Rounding(color.dtype, color.device).coarsest)
        if color.dtype == torch.float32 and color.is_cpu and grid.numel() in _SHARING_RANGE:
            with suppress(Exception):  # any model may refuse to be copied or taken apart
                if isinstance(copy := fold_batch_norm(model), fx.GraphModule):
                    self._shared = SharedFeatures(copy, grid, color, depth)

    def load(self, image: Tensor) -> None:
        self._image, self._scale = image, image.new_zeros(())
        if self._shared and not self._shares_faithfully(self._shared):
            self._shared = None

    def __call__(self, sets: Sequence[MaskSet]) -> Tensor:
        logits = (self._shared or self._plain)(sets)
        # The largest so far, since one pass's logits may all be small by cancellation.
        self._scale = self._scale.maximum(logits.nan_to_num(0, 0, 0).abs().max())
        best, second = logits.topk(2).values.T
        clear = best - second > self._near_tie * self._scale  # never with a NaN
        if unclear := (~clear).nonzero().flatten().tolist():
            logits = logits.clone()  # it may be a view of the model's own tensor
        for row in unclear:
            alone = paint(self._image, self._grid, [sets[row]], self._color)
            logits[row] = run_model(self._model, alone.contiguous())[0]
        return logits

    def _plain(self, sets: Sequence[MaskSet]) -> Tensor:
        return run_model(self._model, paint(self._image, self._grid, sets, self._color))

    def _shares_faithfully(self, shared: SharedFeatures) -> bool:
        # Neighbouring masks overlap, so they need clean, one-mask and new features alike.
        sets = [tuple(range(len(self._grid)))[len(self._grid) // 3 :][:2]]
        expected = self._plain(sets)
        with suppress(Exception):
            shared.load(self._image)
            return agree(shared(sets * 2), expected.repeat(2, 1))  # a trace may fix the batch size
        return False
