"""A cheap first aim for a worn pattern: to drive a detector's backbone far out of its range.

The scores of a sure detector, such as DETR, give a new pattern almost no direction. The size of the
backbone's features does, and needs only the first layers, on a window around the pattern.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.goals import Goal, Outcome
from patchwash.attacks.victim import Through, Victim
from patchwash.threats.threat import Attacked

_MARGIN, _MULTIPLE = 16, 32  # pixels; few distinct sizes keep the convolutions' plans cached


class Backbones(Victim):
    """Its "logits" are the logarithms of each backbone's root mean square feature."""

    def __init__(self, victim: Victim, passes: list[Callable[[Tensor], Tensor]]) -> None:
        super().__init__(victim.models, victim.defense)
        self.passes = passes

    @classmethod
    def reached(cls, victim: Victim, sample: Tensor) -> "Backbones | None":
        """Those of the victim's detectors, if any of them can be stopped half-way."""
        if not isinstance(victim, DetectorVictim):
            return None
        seen = victim.defend(sample)
        passes = [each.features_of_cutouts(seen) for each in victim.quick_copies(seen)]
        return cls(victim, list(filter(None, passes))) if any(passes) else None

    def pass_size(self, images: Tensor) -> int:
        return 4 * super().pass_size(images)

    def outcome(
        self,
        attacked: Attacked,
        batch: Batch,
        searched: Tensor | None = None,
        through: Through = "bpda",
    ) -> Outcome:
        assert searched is not None
        seen = self.defend_in_search(searched, through)
        windows = _windows(seen, torch.nn.functional.interpolate(attacked.mask, seen.shape[2:]))
        sizes = [run(windows).float().square().mean((1, 2, 3)).log() / 2 for run in self.passes]
        return Outcome(
            attacked.images, attacked.mask, torch.stack(sizes)[..., None], batch.labels, None
        )


class Overdrive(Goal):
    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        loss = -outcome.logits.mean((0, 2))
        return loss, torch.zeros_like(loss, dtype=torch.bool)


def _windows(images: Tensor, mask: Tensor) -> Tensor:
    """Cut-outs of one size, each around its image's mask."""
    spans = []
    for across in (2, 1):
        touched = (mask[:, 0].amax(across) > 0).byte()
        side = touched.shape[1]
        first, end = touched.argmax(1), side - touched.flip(1).argmax(1)
        length = round((float((end - first).float().mean()) + 2 * _MARGIN) / _MULTIPLE) * _MULTIPLE
        starts = ((first + end - length) // 2).clamp_max(side - length).clamp_min(0)
        spans.append([slice(start, start + length) for start in starts.tolist()])
    cutouts = zip(images, *spans, strict=True)
    return torch.stack([image[:, rows, columns] for image, rows, columns in cutouts])
