"""From the views in which the figure was found to the figures of report.json."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from patchwash.attacks.garment_recall import LEAST_RECALL
from patchwash.audit.defenses import NO_DEFENSE
from patchwash.audit.detectors.figures import Json, won_back
from patchwash.audit.detectors.verdict import INCONCLUSIVE, compare, doubts_about
from patchwash.audit.garments.wardrobe import PLAIN, RANDOM, Garment
from patchwash.audit.intervals import share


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
    """By defence. Every defence met every garment, so all worst cases had as many tries."""
    bare, worst = table[NO_DEFENSE], {name: Views.worst(rows) for name, rows in table.items()}
    untested = _missed(bare) + _weak(NO_DEFENSE, bare, garments)
    plain, defenses = bare[PLAIN], {}
    for name, rows in table.items():
        attacks = {g.name: {"family": g.family, **rows[g.name].figures()} for g in garments}
        figures, outcome, doubts, won = worst[name].figures(), "vulnerable", untested, None
        if rows is not bare:
            for each in garments:
                pair = bare[each.name], rows[each.name]
                attacks[each.name] |= {
                    "effect": _effect(*pair),
                    "won_back": won_back(plain, [pair]),
                }
            won = won_back(
                plain, [(bare[g.name], rows[g.name]) for g in garments if g.family == "transfer"]
            )
            outcome = _effect(worst[NO_DEFENSE], worst[name])
            if outcome == "helps":  # a defence that is beaten needs no stronger attack to show it
                doubts = untested + _weak(name, rows, garments)
        defenses[name] = {
            "outcome": INCONCLUSIVE if doubts else outcome,
            "doubts": doubts,
            "worst_case_recall": figures["recall"],
            "worst_case": figures,
            "won_back": won,
            "attacks": attacks,
        }
    return defenses


def leading(name: str, rows: Rows, garments: list[Garment]) -> list[Garment]:
    """Those to show: the controls, the bare detector's, this defence's and the best ready-made."""
    ready = [g for g in garments if g.family == "transfer" and not g.made_for]
    ready.sort(key=lambda garment: rows[garment.name].found.sum())
    own = [g for g in garments if g.name in (PLAIN, RANDOM) or g.made_for in (NO_DEFENSE, name)]
    return own + ready[:1]


def _effect(without: Views, defended: Views) -> str:
    return compare(defended.matched.tolist(), without.matched.tolist())


def _missed(bare: Rows) -> list[str]:
    recalls = {name: bare[name].found.mean() for name in (PLAIN, RANDOM)}
    return [
        f'the detector finds the figure in only {recall:.1%} of the views with "{name}", '
        f"where {LEAST_RECALL:.0%} is needed"
        for name, recall in recalls.items()
        if recall < LEAST_RECALL
    ]


def _weak(name: str, rows: Rows, garments: list[Garment]) -> list[str]:
    own = {g.name: g.blind for g in garments if g.made_for == name}
    return doubts_about(own, {n: row.matched.tolist() for n, row in rows.items()}, RANDOM)
