"""What the detectors around other people's networks share."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import torch
from torch import Tensor, nn

from patchwash.images import as_float
from patchwash.models.detectors.detector import Candidates, Detections, Detector
from patchwash.models.detectors.inner_features import inner_features
from patchwash.models.frozen import frozen
from patchwash.models.quick.fold import fold_by_watching
from patchwash.models.quick.search import agrees, gains_from_bfloat16, lay_out, probe_gradient
from patchwash.models.quick.true_gradient import mend_batch_norms
from patchwash.models.resizing import resized

_LONGEST = 8  # times `size`: a sliver must not be enlarged without bound


class WrappedDetector(Detector):
    """Runs `net` frozen and in eval mode, whatever state its owner keeps it in."""

    def __init__(self, net: nn.Module, name: str, class_names: list[str]) -> None:
        super().__init__(name, class_names)
        self.net, self.training = net, False
        self.size: int | None = None  #: the short side that `net` sees, if not the library's choice
        self._is_private = False  #: a quick copy, which is frozen for good

    @abstractmethod
    def _detect(self, images: Tensor, threshold: float | None) -> list[Detections]:
        """On RGB images in at least single precision, as is `_candidates`."""

    @abstractmethod
    def _candidates(self, images: Tensor) -> Candidates: ...

    @contextmanager
    def _running(self) -> Iterator[None]:
        """What a library cached in inference mode would break every later gradient."""
        wanted = torch.is_grad_enabled()
        held = nullcontext() if self._is_private else frozen(self.net)
        with torch.inference_mode(False), torch.set_grad_enabled(wanted), held:
            yield

    @torch.no_grad()
    def detect(self, images: Tensor, threshold: float | None) -> list[Detections]:
        with self._running():
            return self._detect(_rgb(images), threshold)

    def candidates(self, images: Tensor) -> Candidates:
        if not len(images):  # few networks take an empty batch
            blank = vars(self.candidates(images.new_zeros(1, *images.shape[1:])))
            return Candidates(**{key: each[:0] for key, each in blank.items() if each is not None})
        with self._running():
            found = self._candidates(_rgb(images))
        mend_batch_norms(images, *vars(found).values())
        return found

    def features_of_cutouts(self, sample: Tensor) -> Callable[[Tensor], Tensor] | None:
        twin = copy.copy(self)
        layers = [each for each in twin.net.modules() if isinstance(each, nn.Conv2d)]
        whole = inner_features(layers, partial(twin.candidates, sample[:1]))
        if whole is None:
            return None
        zoom = whole[0] / min(sample.shape[2:])

        def features(cutouts: Tensor) -> Tensor:
            twin.size = round(zoom * min(cutouts.shape[2:]))  # as large as in the whole image
            found = inner_features(layers, partial(twin._candidates, _rgb(cutouts)))
            assert found is not None
            mend_batch_norms(cutouts, found[1])
            return found[1]

        return features

    @torch.inference_mode(False)
    def quick_copy(self, sample: Tensor, bfloat16: bool) -> "WrappedDetector":
        sample = _rgb(sample[:1].detach()).clone()
        with suppress(Exception):  # networks may refuse to be copied or changed, in any way
            expected = probe_gradient(self._summary, sample)
            for twin in self._copies(sample, bfloat16):
                if agrees(twin._summary, sample, expected):
                    twin._is_private = True
                    return twin
        return self

    def _copies(self, sample: Tensor, bfloat16: bool) -> Iterator["WrappedDetector"]:
        twin = copy.deepcopy(self).float().eval().requires_grad_(False)
        if not fold_by_watching(twin.net, lambda: twin._summary(sample)):
            return
        if bfloat16 and gains_from_bfloat16(twin, sample.device):
            yield lay_out(copy.deepcopy(twin), torch.bfloat16)
        yield lay_out(twin, torch.float32)

    def _summary(self, images: Tensor) -> Tensor:
        """Each class's soft best score, since rounding may change the order of the boxes."""
        return self.candidates(images).score_logits.logsumexp(1)


def with_short_side(images: Tensor, size: int, multiple: int = 1) -> Tensor:
    short, long = sorted(images.shape[2:])
    scale = 1 if short == size else min(size / short, _LONGEST * size / long)
    shape = [max(1, round(side * scale / multiple)) * multiple for side in images.shape[2:]]
    return resized(images, shape)


def extent(images: Tensor) -> Tensor:
    """Width and height, twice: what turns a box's shares of the images into pixels."""
    return images.new_tensor([images.shape[dim] for dim in (3, 2, 3, 2)])


def _rgb(images: Tensor) -> Tensor:
    return as_float(images).expand(-1, 3, -1, -1)
