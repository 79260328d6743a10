"""From the views in which the figure was found to the figures of report.json."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from patchwash.attacks.garment_recall import LEAST_RECALL
from patchwash.attacks.named_defense import NO_DEFENSE
from patchwash.audit.detectors import summary
from patchwash.audit.detectors.garments.wardrobe import PLAIN, RANDOM, Garment
from patchwash.audit.intervals import share
from patchwash.audit.report import Json


@dataclass(frozen=True)
class Views:
    """One garment behind one defence, as ones and zeros."""

    found: np.ndarray  #: azimuths x repeats, at IoU 0.5
    noticed: np.ndarray  #: likewise, at IoU 0.1
    by_distance: np.ndarray  #: azimuths x distances x repeats, at IoU 0.5

    @classmethod
    def worst(cls, rows: "Rows") -> Self:
        """In each view, whichever garment hides the figure."""
        return cls(*(np.min([vars(r)[n] for r in rows.values()], 0) for n in vars(rows[PLAIN])))

    @property
    def matched(self) -> np.ndarray:
        return self.found.ravel()

    def figures(self) -> Json:
        return {
            "recall": share(self.matched),
            "hidden_10": share(1 - self.noticed.ravel()),
            "by_azimuth": [share(each) for each in self.found],
            "by_distance": [share(each.ravel()) for each in self.by_distance.swapaxes(0, 1)],
            "found": self.matched.tolist(),
        }


Rows = dict[str, Views]  #: by garment


def summarise(table: dict[str, Rows], garments: list[Garment]) -> dict[str, Json]:
    untested = _missed(table[NO_DEFENSE])
    untested += summary.weak_attacks(NO_DEFENSE, table, garments, RANDOM)

    def doubts_of(name: str, outcome: str) -> list[str]:
        if outcome != "helps":  # a defence that is beaten needs no stronger attack to show it
            return untested
        return untested + summary.weak_attacks(name, table, garments, RANDOM)

    worst = {name: Views.worst(rows) for name, rows in table.items()}
    return summary.summarise(table, worst, garments, doubts_of)


def _missed(bare: Rows) -> list[str]:
    recalls = {name: bare[name].found.mean() for name in (PLAIN, RANDOM)}
    return [
        f'the detector finds the figure in only {recall:.1%} of the views with "{name}", '
        f"where {LEAST_RECALL:.0%} is needed"
        for name, recall in recalls.items()
        if recall < LEAST_RECALL
    ]
