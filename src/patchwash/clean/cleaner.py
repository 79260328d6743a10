"""The cleaner: a locator and a filler."""

import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from patchwash.clean.choices import DEFAULT_FILLERS, DEFAULT_METHOD, FILLERS, METHODS
from patchwash.clean.fillers import BlackFiller, Filler, PyramidFiller
from patchwash.clean.frames import Frame, Picture, clean_frame
from patchwash.clean.generator import GeneratorFiller
from patchwash.clean.learned import LearnedLocator
from patchwash.clean.lgs import LGSLocator
from patchwash.clean.locator import Locator
from patchwash.clean.regions import Finding, describe_mask
from patchwash.clean.resurface import resurface
from patchwash.clean.steady import SteadyMask
from patchwash.clean.tvr import TVRLocator
from patchwash.errors import PatchwashError, check_choice
from patchwash.images import as_float, check_images, in_passes, pass_size
from patchwash.models.hardware import device_of, has_fast_bfloat16

_QUICK_FROM = 200_000  # pixels; a smaller video frame is quick enough in single precision


class Cleaner(nn.Module):
    """Finds adversarial patches and paints over them. Other pixels stay bit-identical.

    Args:
        method: "learned", "tvr" or "lgs".
        filler: "generator", "pyramid" or "black"; by default those three, in the methods' order.
        sensitivity: of the learned method, from 0 (fewest false alarms) to 1 (fewest misses).
        weights: of the learned method, from `patchwash train locator`.
        block: TVR's block side in pixels; by default an eighth of the image's short side.
        filler_weights: of the generator, from `patchwash train inpainter`.
    """

    @torch.inference_mode(False)  # or its weights could never be differentiated through
    def __init__(
        self,
        method: str = DEFAULT_METHOD,
        *,
        filler: str | None = None,
        sensitivity: float | None = None,
        weights: str | Path | None = None,
        block: int | None = None,
        filler_weights: str | Path | None = None,
    ) -> None:
        super().__init__()
        self.locator = _make_locator(method, sensitivity, weights, block)
        filler = filler or ("generator" if filler_weights else DEFAULT_FILLERS[method])
        self.filler = _make_filler(filler, filler_weights)
        self.method = method
        # TVR and LGS have no weights to say where `to` has put them.
        self.register_buffer("_place", torch.empty(0, dtype=torch.uint8), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Clean N x C x H x W images in [0, 1], or one C x H x W image."""
        batch = _as_batch(images)
        cleaned = self._fill(batch, self.locator(batch)).view_as(images)
        # torchvision's later transforms go by the type.
        is_tagged = type(images).__module__.startswith("torchvision.")
        return cleaned.as_subclass(type(images)) if is_tagged else cleaned

    def locate(self, images: Tensor) -> Tensor:
        """The mask, N x 1 x H x W, in [0, 1]."""
        mask = self.locator(_as_batch(images))
        # Bytes convert to floats several times faster than bools do.
        mask = (mask.view(torch.uint8) if mask.dtype == torch.bool else mask).to(images.dtype)
        return mask if images.ndim == 4 else mask[0]

    def score(self, images: Tensor) -> Tensor:
        """The differentiable evidence behind the mask, N x 1 x H x W; above 0 is suspect."""
        score = in_passes(self.locator.score, _as_batch(images))
        return score if images.ndim == 4 else score[0]

    def fill(self, images: Tensor, mask: Tensor) -> Tensor:
        """Paint over a mask of your own (N x 1 x H x W, bool or in [0, 1])."""
        batch = _as_batch(images)
        mask = torch.as_tensor(mask, device=images.device)
        expected = (*images.shape[:-3], 1, *images.shape[-2:])
        if mask.shape != expected:
            raise PatchwashError(f"the mask must have shape {expected}, not {tuple(mask.shape)}")
        if mask.dtype != torch.bool and mask.numel() and not 0 <= mask.min() <= mask.max() <= 1:
            raise PatchwashError("the mask must lie in [0, 1]")
        return self._fill(batch, mask.reshape(len(batch), *expected[-3:])).view_as(images)

    def stream(self, frames: Iterable[Picture]) -> Iterator[Frame]:
        """Clean one camera's RGB frames, each as soon as it comes, with masks that hold steady."""
        if isinstance(frames, Picture) and np.ndim(frames) < 4:
            raise PatchwashError("stream takes a sequence of frames: for one, pass [frame]")
        clean_pixels = VideoCleaner(self)
        for frame in frames:
            yield clean_frame(frame, clean_pixels)

    @torch.inference_mode()
    def clean_pixels(
        self, pixels: np.ndarray, locate: Callable[[Tensor], Tensor] | None = None
    ) -> Finding:
        """Clean decoded pixels in place: H x W x 1 or 3, uint8 or uint16. For files of any size."""
        given, images = _as_tensors(pixels, self)
        mask = (locate or self.locator)(images)
        if mask.dtype == torch.bool:
            finding = describe_mask(mask[0, 0].cpu().numpy().view(np.uint8) * 255)
        else:
            finding = describe_mask((as_float(mask[0, 0]) * 255).ceil_().byte().cpu().numpy())
        if finding.regions:
            resurface(images, mask, self.filler, images)
            if images is not given:
                given.copy_(images)
        return finding

    def _fill(self, images: Tensor, mask: Tensor) -> Tensor:
        size = pass_size(images)
        if len(images) > size and (images.requires_grad or mask.requires_grad):
            # Going backward, each write into one result would cost a copy of all of it.
            return in_passes(self._fill, images, mask)
        cleaned = images.clone()
        for first in range(0, len(images), size):
            part, holes, out = (each[first : first + size] for each in (images, mask, cleaned))
            hit = holes.bool().view(torch.uint8).amax((1, 2, 3)).bool()
            if hit.all():
                resurface(part, holes, self.filler, out)
            elif hit.any():
                out[hit] = self._fill(part[hit], holes[hit])
        return cleaned


class VideoCleaner:
    """`Cleaner.clean_pixels` for the frames of one camera, in their order."""

    def __init__(self, cleaner: Cleaner) -> None:
        self.exact, self.steady = cleaner, SteadyMask()
        fast = has_fast_bfloat16(device_of(cleaner))
        self.quick = copy.deepcopy(cleaner).bfloat16() if fast else cleaner

    @torch.inference_mode()
    def look(self, pixels: np.ndarray) -> Tensor:
        """One frame's own mask. Any thread may ask, in any order."""
        return self._for(pixels).locator(_as_tensors(pixels, self.exact)[1])

    def __call__(self, pixels: np.ndarray, seen: Tensor | None = None) -> Finding:
        mask = self.look(pixels) if seen is None else seen
        return self._for(pixels).clean_pixels(pixels, lambda frame: self.steady(frame, mask))

    def _for(self, pixels: np.ndarray) -> Cleaner:
        return self.quick if pixels[:, :, 0].size > _QUICK_FROM else self.exact


def _as_tensors(pixels: np.ndarray, cleaner: Cleaner) -> tuple[Tensor, Tensor]:
    """A view of the pixels as a batch, and the same on the cleaner's device."""
    given = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)  # known as channels-last this way
    return given, given.to(device_of(cleaner))


def _as_batch(images: Tensor) -> Tensor:
    batch = images[None] if isinstance(images, Tensor) and images.ndim == 3 else images
    check_images(batch)
    return batch


def _make_locator(
    method: str, sensitivity: float | None, weights: str | Path | None, block: int | None
) -> Locator:
    check_choice("method", method, METHODS)
    for name, value, owner in (
        ("sensitivity", sensitivity, "learned"),
        ("weights", weights, "learned"),
        ("block", block, "tvr"),
    ):
        if value is not None and method != owner:
            raise PatchwashError(f"{name} is a setting of the method {owner!r}, not of {method!r}")
    if method == "learned":
        return LearnedLocator.load(weights, 0.5 if sensitivity is None else sensitivity)
    return TVRLocator(block) if method == "tvr" else LGSLocator()


def _make_filler(name: str, weights: str | Path | None) -> Filler:
    check_choice("filler", name, FILLERS)
    if name == "generator":
        return GeneratorFiller.load(weights)
    if weights:
        raise PatchwashError(f"only the filler 'generator' takes weights, and {name!r} was chosen")
    return BlackFiller() if name == "black" else PyramidFiller()
