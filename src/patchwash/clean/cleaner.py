"""The cleaner: a locator and a filler."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from patchwash.clean.choices import FILLERS, METHODS
from patchwash.clean.fillers import BlackFiller, Filler, PyramidFiller
from patchwash.clean.generator import SHIPPED_WEIGHTS, GeneratorFiller
from patchwash.clean.lgs import LGSLocator
from patchwash.clean.locator import Locator
from patchwash.clean.regions import Finding, describe_mask
from patchwash.clean.resurface import resurface
from patchwash.clean.tvr import TVRLocator
from patchwash.errors import PatchwashError, check_choice
from patchwash.images import as_float, check_images


class Cleaner(nn.Module):
    """Finds adversarial patches and paints over them. Other pixels stay bit-identical.

    Args:
        method: "tvr" or "lgs".
        filler: "pyramid", "generator" or "black". LGS defaults to black, TVR to the pyramid.
        block: TVR's block side in pixels; by default an eighth of the image's short side.
        filler_weights: a file from `patchwash train inpainter`. It selects the generator.
    """

    def __init__(
        self,
        method: str = METHODS[0],
        *,
        filler: str | None = None,
        block: int | None = None,
        filler_weights: str | Path | None = None,
    ) -> None:
        super().__init__()
        check_choice("method", method, METHODS)
        if block is not None and method != "tvr":
            raise PatchwashError(f"block is a setting of the method 'tvr', not of {method!r}")
        self.locator: Locator = TVRLocator(block) if method == "tvr" else LGSLocator()
        if filler is None:
            filler = "generator" if filler_weights else "black" if method == "lgs" else "pyramid"
        self.filler = _make_filler(filler, filler_weights)

    def forward(self, images: Tensor) -> Tensor:
        """Clean N x C x H x W images in [0, 1], or one C x H x W image."""
        batch = _as_batch(images)
        return self._fill(batch, self.locator(batch)).view_as(images)

    def locate(self, images: Tensor) -> Tensor:
        """The mask, N x 1 x H x W, in [0, 1]."""
        mask = self.locator(_as_batch(images))
        # Bytes convert to floats several times faster than bools do.
        mask = (mask.view(torch.uint8) if mask.dtype == torch.bool else mask).to(images.dtype)
        return mask if images.ndim == 4 else mask[0]

    def score(self, images: Tensor) -> Tensor:
        """The differentiable evidence behind the mask, N x 1 x H x W; above 0 is suspect."""
        score = self.locator.score(_as_batch(images))
        return score if images.ndim == 4 else score[0]

    def fill(self, images: Tensor, mask: Tensor) -> Tensor:
        """Paint over a mask of your own (N x 1 x H x W, bool or in [0, 1])."""
        batch = _as_batch(images)
        expected = (*images.shape[:-3], 1, *images.shape[-2:])
        if mask.shape != expected:
            raise PatchwashError(f"the mask must have shape {expected}, not {tuple(mask.shape)}")
        if mask.numel() and not 0 <= mask.min() <= mask.max() <= 1:
            raise PatchwashError("the mask must lie in [0, 1]")
        return self._fill(batch, mask.reshape(len(batch), *expected[-3:])).view_as(images)

    @torch.inference_mode()
    def clean_pixels(self, pixels: np.ndarray) -> Finding:
        """Clean decoded pixels in place: H x W x 1 or 3, uint8 or uint16. For files of any size."""
        images = torch.from_numpy(pixels).permute(2, 0, 1)[None]
        mask = self.locator(images)
        if mask.dtype == torch.bool:
            finding = describe_mask(mask[0, 0].numpy().view(np.uint8) * 255)
        else:
            finding = describe_mask((as_float(mask[0, 0]) * 255).ceil_().byte().numpy())
        if finding.regions:
            resurface(images, mask, self.filler, images)
        return finding

    def _fill(self, images: Tensor, mask: Tensor) -> Tensor:
        cleaned = images.clone()
        hit = mask.bool().view(torch.uint8).amax((1, 2, 3)).bool()
        if len(images) and hit.all():
            resurface(images, mask, self.filler, cleaned)
        elif hit.any():
            cleaned[hit] = self._fill(images[hit], mask[hit])
        return cleaned


def _as_batch(images: Tensor) -> Tensor:
    batch = images[None] if isinstance(images, Tensor) and images.ndim == 3 else images
    check_images(batch)
    return batch


def _make_filler(name: str, weights: str | Path | None) -> Filler:
    check_choice("filler", name, FILLERS)
    if name == "generator":
        return GeneratorFiller.load(Path(weights or SHIPPED_WEIGHTS))
    if weights:
        raise PatchwashError(f"only the filler 'generator' takes weights, and {name!r} was chosen")
    return BlackFiller() if name == "black" else PyramidFiller()
