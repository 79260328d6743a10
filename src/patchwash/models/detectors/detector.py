"""The one interface of all object detectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from torch import Tensor, nn

from patchwash.data.class_labels import find_class
from patchwash.errors import PatchwashError
from patchwash.images import check_images, pass_size


class Detections(TypedDict):
    """One image's objects, as torchvision gives them."""

    boxes: Tensor  #: M x 4, as x1, y1, x2, y2 in the pixels of the image given
    scores: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Candidates:
    """The boxes before thresholds and NMS, all differentiable.

    Probabilities are kept as log-odds, because those of a sure detector round to 1.
    """

    boxes: Tensor  #: N x K x 4, like `Detections`'
    object_logits: Tensor  #: N x K: there is an object
    class_logits: Tensor  #: N x K x classes: it is of this class, if there is one
    score_logits: Tensor  #: N x K x classes: the score that a detection would get
    features: Tensor | None = None  #: N x D x h x w: the deepest map, covering the whole image

    @property
    def objectness(self) -> Tensor:
        return self.object_logits.sigmoid()

    @property
    def scores(self) -> Tensor:
        return self.score_logits.sigmoid()


class Detector(nn.Module, ABC):
    """Images in [0, 1] to detections. Resizing and normalisation happen inside."""

    def __init__(self, name: str, class_names: list[str]) -> None:
        super().__init__()
        self.name = name
        self.class_names = class_names  #: by label

    def forward(
        self, images: Tensor | Sequence[Tensor], threshold: float | None = None
    ) -> list[Detections]:
        """A batch, or C x H x W images of any sizes. By default, the library's own threshold."""
        batches = [images] if isinstance(images, Tensor) else [each[None] for each in images]
        for batch in batches:
            check_images(batch)
        parts = (part for batch in batches if len(batch) for part in batch.split(pass_size(batch)))
        return [found for part in parts for found in self.detect(part, threshold)]

    @abstractmethod
    def detect(self, images: Tensor, threshold: float | None) -> list[Detections]:
        """The final detections in a checked batch, grey or RGB."""

    @abstractmethod
    def candidates(self, images: Tensor) -> Candidates:
        """The boxes of a batch before thresholds and NMS."""

    def quick_copy(self, sample: Tensor, bfloat16: bool) -> "Detector":
        """A faster stand-in, to search with on images like `sample`."""
        return self

    def features_of_cutouts(self, sample: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Its backbone's middle, if that can be reached, on cut-outs of images like `sample`."""
        return None

    def label_of(self, name: int | str) -> int:
        label, count = find_class(str(name), self.class_names), len(self.class_names)
        if not 0 <= label < count:
            raise PatchwashError(f"{self.name} has classes 0..{count - 1}, not {label}")
        return label


def library_of(model: nn.Module) -> str | None:
    """Whose detector this is, if it is one. Goes by class names, so as to import no library."""
    if isinstance(model, Detector):
        return "patchwash"
    for each in type(model).__mro__:
        library, name = each.__module__.partition(".")[0], each.__name__
        if (
            (library == "torchvision" and name in ("GeneralizedRCNN", "RetinaNet", "FCOS", "SSD"))
            or (library == "transformers" and name.endswith("ForObjectDetection"))
            or (library == "ultralytics" and name == "DetectionModel")
            or (library == "ultralytics" and name == "Model" and model.task != "classify")
        ):
            return library
    return None


def not_a_classifier(name: str) -> PatchwashError:
    return PatchwashError(
        f"{name} is an object detector, and this needs a classifier: detectors open with "
        "load_detector"
    )
