"""The findings on whole garments, in plain words."""

from patchwash.attacks.named_defense import NO_DEFENSE
from patchwash.audit.detectors.garments.wardrobe import PLAIN, RANDOM, TRAINED
from patchwash.audit.detectors.verdict import inconclusive, worst_case
from patchwash.audit.report import Json
from patchwash.audit.verdict import percent

_OUTCOMES = {
    "helps": "helps against whole garments",
    "gives no clear help": "does not help against whole garments by any clear margin",
    "does harm": "does not help against whole garments, and does harm",
}
_CONTROLS = {PLAIN: "in plain clothes", RANDOM: "in a random garment"}


def judge(settings: Json, defenses: dict[str, Json]) -> list[str]:
    bare = defenses[NO_DEFENSE]
    others = [_defended(name, each, bare) for name, each in defenses.items() if each is not bare]
    return [_bare(bare), *others, _scope(settings)]


def _recall(summary: Json, garment: str) -> str:
    return percent(summary["attacks"][garment]["recall"])


def _bare(bare: Json) -> str:
    found = (
        f"figure is found in {_recall(bare, PLAIN)} of the views in plain clothes, "
        f"{_recall(bare, RANDOM)} in a random garment and {_recall(bare, TRAINED)} in a trained one"
    )
    worst = bare["worst_case_recall"]
    if bare["doubts"]:
        return f"{inconclusive(NO_DEFENSE, bare)} The {found}."
    return f"Without a defence, the {found}. The worst case is {percent(worst)}."


def _defended(name: str, defended: Json, bare: Json) -> str:
    def both(garment: str) -> str:
        return f"{_recall(defended, garment)} with it, {_recall(bare, garment)} without"

    said = [worst_case(name, defended, bare, _OUTCOMES.get(defended["outcome"], ""))]
    effect = defended["attacks"][TRAINED]["effect"]
    said.append(f"Against a garment made without knowing it, it {effect} ({both(TRAINED)}).")
    for garment, worn in _CONTROLS.items():
        if defended["attacks"][garment]["effect"] == "does harm":
            said.append(f"It hurts the detection of a figure {worn} ({both(garment)}).")
        else:
            said.append(f"Recall {worn} is {both(garment)}.")
    return " ".join(said)


def _scope(settings: Json) -> str:
    return (
        f"These figures are for {settings['views']} rendered views of the built-in figure from "
        f"{settings['distance']} m, at {settings['size']} px, in poses and over "
        f"{settings['images']} photos that the audit's garments were not trained on. Nothing was "
        "printed or worn."
    )
