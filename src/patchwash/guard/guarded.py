"""The guard: a cleaner, a classifier, and a check of the region that the answer hangs on."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchwash.clean.cleaner import Cleaner
from patchwash.clean.generator import GeneratorFiller
from patchwash.errors import PatchwashError, check_at_least
from patchwash.guard.inquest import Inquest
from patchwash.guard.windows import Windows
from patchwash.images import check_images
from patchwash.models.frozen import frozen
from patchwash.models.hardware import device_of, weight_of
from patchwash.models.logits import checked_logits
from patchwash.models.quick.search import Forward, in_own_precision


class Verdict(NamedTuple):
    logits: Tensor
    distrust: Tensor  #: N, in [0, 1]: the weight of the masked pass in the logits
    region: Tensor  #: N x 1 x H x W, bool: what that pass masked; empty without distrust
    cleaned: Tensor  #: N x 1 x H x W, bool: the pixels that the cleaner changed


class Guard(nn.Module):
    """Images to logits, like `model`, but one small region cannot dictate the answer.

    Args:
        cleaner: runs first; `Cleaner()` by default, `nn.Identity()` for none.
        patch_size: the side of the patch to expect, in pixels; by default 50 / 224 of the short
            side.
    """

    @torch.inference_mode(False)  # or its weights could never be differentiated through
    def __init__(
        self, model: nn.Module, *, cleaner: nn.Module | None = None, patch_size: int | None = None
    ) -> None:
        super().__init__()
        for name, module in (("model", model), ("cleaner", model if cleaner is None else cleaner)):
            if not isinstance(module, nn.Module):
                kind = type(module).__name__
                raise PatchwashError(f"the {name} must be an nn.Module, not {kind}")
        check_at_least(1, patch_size=patch_size)
        device = device_of(model)
        self.model, self.patch_size = model, patch_size
        self.cleaner = Cleaner().to(device) if cleaner is None else cleaner
        self.filler = GeneratorFiller.load(None).to(device)
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        return self.examine(images).logits

    def locate(self, images: Tensor) -> Tensor:
        """N x 1 x H x W: 1 where the cleaner painted, and the distrust inside its region."""
        verdict = self.examine(images)
        doubted = verdict.region * verdict.distrust[:, None, None, None]
        return doubted.masked_fill(verdict.cleaned, 1).to(images.dtype)

    def examine(self, images: Tensor) -> Verdict:
        """The logits, together with what was distrusted."""
        check_images(images)
        if not len(images):  # only a pass can tell the number of classes
            some = self.examine(images.new_zeros(1, *images.shape[1:]))
            return Verdict(*(each[:0] for each in some))
        inquest = self.inquest(images, self._logits)
        wanted = torch.is_grad_enabled() and images.requires_grad
        with frozen(self), torch.set_grad_enabled(wanted):
            cleaned = self.cleaner(images)
            if cleaned.shape != images.shape:
                raise PatchwashError("the cleaner must return images of the shape that it is given")
            logits, distrust, region = inquest(cleaned)
        logits = logits.to(weight_of(self.model, images).dtype)
        return Verdict(logits, distrust.detach(), region, (cleaned != images).any(1, True))

    def inquest(self, images: Tensor, forward: Forward) -> Inquest:
        """The step after cleaning, for images of this size and the model or a copy of it."""
        return Inquest(forward, self.filler, Windows.covering(images, self.patch_size))

    def _logits(self, images: Tensor) -> Tensor:
        return checked_logits(in_own_precision(self.model)(images), len(images))
