"""Object detectors under attack, and what they make of a scene."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch
from patchwash.attacks.goals import Outcome
from patchwash.attacks.victim import Through, Victim
from patchwash.errors import PatchwashError
from patchwash.models.detectors.detector import Candidates, Detections, Detector
from patchwash.models.hardware import weight_of
from patchwash.models.isolation import isolated
from patchwash.threats.threat import Attacked


@dataclass(frozen=True)
class Sighting(Outcome):
    """`labels` is the truth of `threats/worn.py`. Candidates keep only the class under attack."""

    candidates: list[Candidates]  #: of each detector


class DetectorVictim(Victim):
    """One detector or an ensemble, behind an optional defence, watching for one class."""

    def __init__(
        self,
        detector: Detector | Sequence[Detector],
        label: int | str,
        defense: nn.Module | None = None,
        bfloat16: bool = True,
    ) -> None:
        super().__init__(detector, defense, bfloat16)
        self.detectors = [each for each in self.models if isinstance(each, Detector)]
        if len(self.detectors) < len(self.models):
            raise PatchwashError("this attack needs a detector from `load_detector`")
        # Libraries number the same class differently, so the others look it up by name.
        first = self.detectors[0]
        self.class_name = first.class_names[first.label_of(label)]
        self.labels = [first.label_of(label)]
        self.labels += [each.label_of(self.class_name) for each in self.detectors[1:]]
        self._quick: list[Detector] = []

    def quick_copies(self, seen: Tensor) -> list[Detector]:
        """To search with. They are made once, for the first images that the detectors see."""
        sample = seen[:1].detach()
        self._quick = self._quick or [d.quick_copy(sample, self.bfloat16) for d in self.detectors]
        return self._quick

    def on_trial(self) -> AbstractContextManager[None]:
        """Around its first use, so that a pipeline which cannot run is refused in a line."""
        return isolated("the detector fails" + " behind this defence" * (self.defense is not None))

    def detections(self, images: Tensor, threshold: float) -> list[Detections]:
        """The real pipeline's objects of the class in each image: those that any detector finds."""
        found: list[Detections] = []
        for part in images.split(self.pass_size(images)):
            defended = self.defend(part)
            scale = part.new_tensor(_ratios(part, defended), dtype=torch.float32)
            answers = [
                each(defended.to(weight_of(each, part).dtype).clamp(0, 1), threshold)
                for each in self.detectors
            ]
            found += [self._joined(each, scale) for each in zip(*answers, strict=True)]
        return found

    def _joined(self, answers: Sequence[Detections], scale: Tensor) -> Detections:
        kept = [(a, a["labels"] == label) for a, label in zip(answers, self.labels, strict=True)]
        scores = torch.cat([answer["scores"][mine].float() for answer, mine in kept])
        return {
            "boxes": torch.cat([answer["boxes"][mine].float() for answer, mine in kept]) * scale,
            "scores": scores,
            "labels": torch.full_like(scores, self.labels[0], dtype=torch.long),
        }

    def outcome(
        self,
        attacked: Attacked,
        batch: Batch,
        searched: Tensor | None = None,
        through: Through = "bpda",
    ) -> Sighting:
        if searched is None:
            seen, detectors = self.defend(attacked.images), self.detectors
        else:
            seen = self.defend_in_search(searched, through)
            detectors = self.quick_copies(seen)
        scale = seen.new_tensor(_ratios(attacked.images, seen))
        found = [
            _narrowed(detector.candidates(seen), label, scale)
            for detector, label in zip(detectors, self.labels, strict=True)
        ]
        logits = torch.cat([each.score_logits for each in found], 1)[None, :, :, 0]
        truth = batch.labels if attacked.truth is None else attacked.truth
        return Sighting(attacked.images, attacked.mask, logits, truth, None, found)


def _ratios(images: Tensor, defended: Tensor) -> list[float]:
    """What takes a box back to the images, behind a defence that resizes them."""
    return [images.shape[dim] / defended.shape[dim] for dim in (3, 2, 3, 2)]


def _narrowed(found: Candidates, label: int, scale: Tensor) -> Candidates:
    return replace(
        found,
        boxes=found.boxes * scale,
        class_logits=found.class_logits[..., label, None],
        score_logits=found.score_logits[..., label, None],
    )
