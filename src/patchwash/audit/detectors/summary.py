"""From what was found in each scene to the figures that patches and garments share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from patchwash.attacks.named_defense import NO_DEFENSE
from patchwash.audit.detectors.outfit import Cloth, Outfit
from patchwash.audit.intervals import jackknife
from patchwash.audit.report import Json
from patchwash.audit.verdict import effect


class Scored(Protocol):
    """All the scenes, in one outfit and behind one defence."""

    @property
    def matched(self) -> np.ndarray:
        """The objects found in each scene."""

    def figures(self) -> Json: ...


Table = Mapping[str, Mapping[str, Scored]]  #: by defence, then by outfit


def summarise(
    table: Table,
    worst: Mapping[str, Scored],
    outfits: Sequence[Outfit[Any]],
    doubts_of: Callable[[str, str], list[str]],
) -> dict[str, Json]:
    """By defence. Every defence met every outfit, so all worst cases had as many tries.

    `doubts_of` takes a defence's name and its outcome. The first outfit is the clean one.
    """
    bare, defenses = table[NO_DEFENSE], {}
    clean, unaware = bare[outfits[0].name], [o.name for o in outfits if o.family == "transfer"]
    for name, rows in table.items():
        attacks = {o.name: {"family": o.family, **rows[o.name].figures()} for o in outfits}
        figures, outcome, won = worst[name].figures(), "vulnerable", None
        if rows is not bare:
            for each, row in attacks.items():
                row["effect"] = compare(rows[each], bare[each])
                row["won_back"] = won_back(clean, [(bare[each], rows[each])])
            figures["won_back"] = won_back(clean, [(worst[NO_DEFENSE], worst[name])])
            outcome = compare(worst[name], worst[NO_DEFENSE])
            won = won_back(clean, [(bare[each], rows[each]) for each in unaware])
        doubts = doubts_of(name, outcome)
        defenses[name] = {
            "outcome": "inconclusive" if doubts else outcome,
            "doubts": doubts,
            "worst_case_recall": figures["recall"],
            "worst_case": figures,
            "won_back": won,
            "attacks": attacks,
        }
    return defenses


def compare(row: Scored, without: Scored) -> str:
    """Whether the first finds more, scene by scene."""
    gains = row.matched - without.matched
    return effect(int((gains > 0).sum()), int((gains < 0).sum()))


def weak_attacks(
    defense: str, table: Table, outfits: Sequence[Outfit[Any]], control: str
) -> list[str]:
    """Why the outfits made for a defence do not show what an attacker can do, unless one does."""
    rows, doubts = table[defense], []
    for outfit in outfits:
        if outfit.made_for != defense:
            continue
        if outfit.blind:
            doubts.append(f'"{outfit.name}" had no gradient to follow')
        elif compare(rows[control], rows[outfit.name]) == "helps":
            return []
        else:
            doubts.append(f'"{outfit.name}" did not clearly beat random pixels')
    return doubts


def leading(defense: str, table: Table, outfits: list[Outfit[Cloth]]) -> list[Outfit[Cloth]]:
    """The attacks to show: the bare detector's, this defence's, and the best ready-made one."""
    ready = [each for each in outfits if each.family == "transfer" and each.made_for is None]
    ready.sort(key=lambda outfit: table[defense][outfit.name].matched.sum())
    return [each for each in outfits if each.made_for in (NO_DEFENSE, defense)] + ready[:1]


def ratio(parts: np.ndarray, wholes: np.ndarray, repeats: int = 1) -> Json | None:
    """Of two sums over scenes, in which each object is counted `repeats` times."""
    part, whole = int(parts.sum()), int(wholes.sum())
    if whole <= 0:
        return None
    pairs = zip(parts.tolist(), wholes.tolist(), strict=True)
    left_out = [(part - p) / (whole - w) for p, w in pairs if whole > w and (p or w)]
    return jackknife(part / whole, left_out, math.ceil(whole / repeats))


def won_back(clean: Scored, pairs: Iterable[tuple[Scored, Scored]]) -> Json | None:
    """Of the recall that the bare detector loses, over attacks given as (bare, defended).

    Attacks that do not clearly hurt it are left out: a share of their loss would be noise.
    """
    pairs = [(bare, defended) for bare, defended in pairs if compare(clean, bare) == "helps"]
    if not pairs:
        return None
    counts = np.array([(d.matched - b.matched, clean.matched - b.matched) for b, d in pairs])
    won, lost = counts.sum(0)
    return ratio(won, lost, len(counts))
