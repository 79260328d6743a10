"""PatchCleanser: Xiang, Mahloujifar and Mittal, USENIX Security 2022."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from patchwash.certify.certificate import Certificate, as_labels, check_classes
from patchwash.certify.masks import MaskSet, color_for, mask_grid, paint
from patchwash.certify.passes import MaskedPasses, agree
from patchwash.certify.rounds import Rounds
from patchwash.certify.running import as_certified, no_gradients, run_model
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import check_images
from patchwash.models.hardware import weight_of

MEAN_COLOR = (0.485, 0.456, 0.406)
_MASKS_PER_SIDE = {1: 6, 2: 4}
_MOST_PASSES = 100_000


class PatchCleanser(nn.Module):
    """A classifier behind double masking, against one or two upright square patches.

    `masks_per_side` defaults to 6 for one patch and 4 for two. `mask_color` is RGB or a grey level.
    """

    def __init__(
        self,
        model: nn.Module,
        patch_size: int = 32,
        *,
        mask_color: float | Sequence[float] = MEAN_COLOR,
        masks_per_side: int | None = None,
        patch_count: int = 1,
        batch_size: int = 16,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise PatchwashError(f"the model must be an nn.Module, not {type(model).__name__}")
        if patch_count not in _MASKS_PER_SIDE:
            raise PatchwashError(f"patch_count must be 1 or 2, not {patch_count}")
        side = _MASKS_PER_SIDE[patch_count] if masks_per_side is None else masks_per_side
        counts = {"patch_size": patch_size, "masks_per_side": side, "batch_size": batch_size}
        for name, value in counts.items():
            if not hasattr(value, "__index__"):
                raise PatchwashError(f"{name} must be a whole number, not {value!r}")
        check_at_least(1, **counts)
        side, patch_count = int(side), int(patch_count)
        passes = sum(math.comb(side**2, n) for n in range(patch_count, 2 * patch_count + 1))
        if passes > _MOST_PASSES:
            raise PatchwashError(
                f"{side} masks a side need {passes:,} passes an image, "
                f"and the limit is {_MOST_PASSES:,}: use fewer masks"
            )
        color = torch.as_tensor(mask_color, dtype=torch.float64).flatten().tolist()
        if len(color) not in (1, 3) or not all(0 <= level <= 1 for level in color):
            raise PatchwashError(f"mask_color must be 1 or 3 values in [0, 1], not {mask_color}")
        self.model, self.patch_size, self.mask_color = model, patch_size, tuple(color)
        self.masks_per_side, self.patch_count, self.batch_size = side, patch_count, batch_size

    def forward(self, images: Tensor) -> Tensor:
        """The logits, and the gradient, of the masked pass that decides each prediction."""
        inputs, grid, color, masks = self._prepare(images)
        with as_certified(self.model, inputs.device):
            if not len(inputs):
                return self.model(inputs).to(images.device)
            decided, chosen = [], []
            with no_gradients():
                for rounds in self._rounds(inputs, grid, color, masks):
                    index = rounds.deciding_mask()
                    decided.append(rounds.logits[index])
                    chosen.append(masks[index])
            logits = torch.stack(decided)
            if inputs.requires_grad and torch.is_grad_enabled():
                masked = [paint(x, grid, [m], color) for x, m in zip(inputs, chosen, strict=True)]
                live = run_model(self.model, torch.cat(masked))
                # Only the gradient is taken: in another batch, a near tie may round the other way.
                logits = logits + (live - live.detach()).nan_to_num()
        return logits.to(images.device)

    def certify(self, images: Tensor, labels: Tensor | Sequence[int]) -> Certificate:
        """Predict, and certify each image whose true label survives every pair of masks."""
        inputs, grid, color, masks = self._prepare(images)
        labels = as_labels(labels, len(images))
        prediction, certified = [], []
        if len(images):
            with as_certified(self.model, inputs.device), no_gradients():
                self._check_fit(inputs[:1].detach(), labels)
                every = self._rounds(inputs, grid, color, masks)
                for rounds, label in zip(every, labels.tolist(), strict=True):
                    prediction.append(rounds.votes[rounds.deciding_mask()])
                    certified.append(rounds.certifies(label))
        return Certificate(
            torch.tensor(prediction, dtype=torch.long, device=images.device),
            torch.tensor(certified, dtype=torch.bool, device=images.device),
        )

    def _prepare(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, list[MaskSet]]:
        """The images as the model takes them, the grid, its colour and the first round's masks."""
        check_images(images)
        inputs = images.to(weight_of(self.model, images))
        grid = mask_grid(images.shape[2], images.shape[3], self.patch_size, self.masks_per_side)
        masks = list(combinations(range(len(grid)), min(self.patch_count, len(grid))))
        return inputs, grid.to(inputs.device), color_for(inputs, self.mask_color), masks

    def _rounds(
        self, inputs: Tensor, grid: Tensor, color: Tensor, masks: list[MaskSet]
    ) -> Iterator[Rounds]:
        passes = MaskedPasses(self.model, grid, color, 2 * self.patch_count)
        for image in inputs.detach():
            passes.load(image)
            yield Rounds(passes, masks, self.batch_size)

    def _check_fit(self, image: Tensor, labels: Tensor) -> None:
        logits, again = (run_model(self.model, image.clone()) for _ in range(2))
        if not agree(logits, again):
            raise PatchwashError("the model is random even in eval mode, so no certificate holds")
        check_classes(labels, logits.shape[1])


def patch_cleanser(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | Sequence[int],
    patch_size: int = 32,
    mask_color: float | Sequence[float] = MEAN_COLOR,
    *,
    masks_per_side: int | None = None,
    patch_count: int = 1,
    batch_size: int = 16,
) -> Certificate:
    """PatchCleanser's prediction and certificate for each image. See `PatchCleanser`."""
    defense = PatchCleanser(
        model,
        patch_size,
        mask_color=mask_color,
        masks_per_side=masks_per_side,
        patch_count=patch_count,
        batch_size=batch_size,
    )
    return defense.certify(images, labels)
