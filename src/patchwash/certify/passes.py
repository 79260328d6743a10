"""A model's logits for masked images, by the fastest way that decides as the model itself does."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, fx, nn

from patchwash.certify.masks import MaskSet, paint
from patchwash.certify.reuse import SharedFeatures
from patchwash.errors import PatchwashError
from patchwash.models.fold import fold_batch_norm

# Both are shares of the largest logit. Rounding in float32 is about 1e-6 of it.
_AGREEMENT = 1e-4
_NEAR_TIE = 2e-3
# Mask pixels in a grid. Below, sharing costs more than it saves; above, its tables outgrow memory.
_SHARING_RANGE = range(2**17, 2**23)


def run_model(model: nn.Module, images: Tensor) -> Tensor:
    try:
        logits = model(images)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise PatchwashError(f"the model fails on {tuple(images.shape)} images: {cause}") from error
    if isinstance(logits, Tensor) and logits.ndim == 1 == len(images):
        logits = logits[None]  # the model squeezed a batch of one away
    found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if isinstance(found, str) or len(found) != 2 or found[0] != len(images) or found[1] < 2:
        raise PatchwashError(f"the model must return N x classes logits, 2 or more, not {found}")
    return logits


def agree(logits: Tensor, expected: Tensor) -> bool:
    slack = _AGREEMENT * float(expected.nan_to_num(0, 0, 0).abs().max())
    return logits.shape == expected.shape and logits.allclose(expected, 0, slack, equal_nan=True)


class MaskedPasses:
    """`load` an image, then call with sets of up to `depth` masks. The model is already frozen."""

    def __init__(self, model: nn.Module, grid: Tensor, color: Tensor, depth: int) -> None:
        self._model, self._grid, self._color = model, grid, color
        self._shared: SharedFeatures | None = None
        # Half precision and a GPU's TF32 round too coarsely to tell a near tie from a clear win.
        if color.dtype == torch.float32 and color.is_cpu and grid.numel() in _SHARING_RANGE:
            with suppress(Exception):  # any model may refuse to be copied or taken apart
                if isinstance(copy := fold_batch_norm(model), fx.GraphModule):
                    self._shared = SharedFeatures(copy, grid, color, depth)

    def load(self, image: Tensor) -> None:
        self._image = image
        if self._shared and not self._shares_faithfully(self._shared):
            self._shared = None

    def __call__(self, sets: Sequence[MaskSet]) -> Tensor:
        if not self._shared:
            return self._plain(sets)
        logits = self._shared(sets)
        best, second = logits.topk(2).values.T
        clear = best - second > _NEAR_TIE * logits.abs().amax(1)  # never with NaN or infinity
        if unclear := (~clear).nonzero().flatten().tolist():
            logits[unclear] = self._plain([sets[i] for i in unclear])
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
