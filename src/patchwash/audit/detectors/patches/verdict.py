"""The findings on flat patches, in plain words."""

from operator import itemgetter

from patchwash.attacks.named_defense import NO_DEFENSE
from patchwash.audit.detectors.verdict import inconclusive, worst_case
from patchwash.audit.report import Json
from patchwash.audit.verdict import percent


def judge(settings: Json, defenses: dict[str, Json]) -> list[str]:
    bare = defenses[NO_DEFENSE]
    others = [_defended(name, each, bare) for name, each in defenses.items() if each is not bare]
    return [_bare(bare), *others, _scope(settings, bare)]


def _bare(bare: Json) -> str:
    clean, worst = bare["attacks"]["clean"], bare["worst_case"]
    lowest = min(
        (row["ap50"] for row in (worst, *bare["attacks"].values())), key=itemgetter("value")
    )
    fall = (
        f"take recall from {percent(clean['recall'])} to {percent(worst['recall'])}, and AP50 "
        f"from {percent(clean['ap50'])} to {percent(lowest)}. Random pixels leave a recall "
        f"of {percent(bare['attacks']['random patch']['recall'])}."
    )
    if bare["doubts"]:
        return f"{inconclusive(NO_DEFENSE, bare)} The patches that were tried {fall}"
    return f"Without a defence, patches {fall}"


def _defended(name: str, defended: Json, bare: Json) -> str:
    said = [worst_case(name, defended, bare, defended["outcome"])]
    if won := defended["won_back"]:
        low, high = won["interval"]
        said.append(
            f"It wins back {percent(won)} ({low:.0%} to {high:.0%}) of the recall lost to "
            "patches made without knowing it."
        )
    with_it, without = (each["attacks"]["clean"]["ap"]["value"] for each in (defended, bare))
    return " ".join([*said, f"Clean AP is {with_it:.1%} with it, {without:.1%} without."])


def _scope(settings: Json, bare: Json) -> str:
    size = settings["size"]
    said = (
        f"These figures are for {settings['objects']} objects of class {settings['class']} in "
        f"{settings['images']} whole photos"
        + f", which the detector saw with a short side of {size} px" * bool(size)
        + " (the preset's size: set the one that you deploy)" * settings["size_from_preset"]
    )
    if settings["labels"] == "detector":
        return (
            f"{said}. There were no labels, so the detector's own clean output stands in: its "
            "clean scores are perfect by definition."
        )
    said += ", against the given labels."
    clean = bare["attacks"]["clean"]
    apart = percent(clean["ap50_without_unlabelled"])
    if apart != percent(clean["ap50"]):
        said += (
            f" Sure boxes away from every label ({settings['unlabelled']}) count as false alarms; "
            f"if they are unlabelled objects, clean AP50 is {apart}."
        )
    return said
