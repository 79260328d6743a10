"""The report's findings, in plain words."""

from scipy.stats import binomtest

from patchwash.attacks.named_defense import NO_DEFENSE
from patchwash.audit.report import Json, failed_checks


def judge(settings: Json, defenses: dict[str, Json]) -> list[str]:
    bare = defenses[NO_DEFENSE]
    if settings["already_attacked"]:
        return [
            f"{subject(name)}, the model is right on {percent(each['unaware_accuracy'])} of "
            "these images. No further attack was run."
            for name, each in defenses.items()
        ]
    clean, worst = (percent(bare[key]) for key in ("clean_accuracy", "worst_case_accuracy"))
    changes = settings["changes"]
    outcome = (
        f"accuracy is {clean}, and {worst} is shown to survive {changes}"
        if bare["inconclusive_images"]
        else f"{changes} take accuracy from {clean} to {worst}"
    )
    lines = [f"Without a defence, {outcome}.{_doubts(bare)}"]
    patches = settings["threat"] == "patch"
    lines += [_compare(name, d, bare, patches) for name, d in defenses.items() if d is not bare]
    if not settings["differentiable"]:
        lines.append(
            "The model is a black box, so no attack with its gradients was tried. "
            "These figures are no evidence of robustness: an attacker with its weights does better."
        )
    return lines


def _compare(name: str, defended: Json, bare: Json, patches: bool) -> str:
    pairs = enumerate(zip(defended["broken_by"], bare["broken_by"], strict=True))
    decided = [image for image, pair in pairs if "inconclusive" not in pair]

    def broken(summary: Json) -> set[int]:
        return {image for image in decided if summary["broken_by"][image]}

    unaware = _effect(set(defended["broken_unaware"]), set(bare["broken_unaware"]))
    worst = _effect(broken(defended), broken(bare))
    if worst == "helps" and failed_checks(defended):
        worst = "is not shown to help"
    figures = {
        key: f"{percent(defended[key])} with it, {percent(bare[key])} without"
        for key in ("clean_accuracy", "unaware_accuracy", "worst_case_accuracy")
    }
    pasted = (
        f"Against patches made without knowing it, it {unaware} ({figures['unaware_accuracy']}). "
    )
    return (
        f"Against an attacker who knows it, {name} {worst} ({figures['worst_case_accuracy']}). "
        f"{pasted * patches}Clean accuracy is {figures['clean_accuracy']}.{_doubts(defended)}"
    )


def _effect(broken: set[int], broken_without: set[int]) -> str:
    return effect(len(broken_without - broken), len(broken - broken_without))


def effect(saved: int, lost: int) -> str:
    """A sign test on the images where two pipelines differ."""
    if not saved + lost or binomtest(saved, saved + lost).pvalue >= 0.05:
        return "gives no clear help"
    return "helps" if saved > lost else "does harm"


def _doubts(summary: Json) -> str:
    doubts = ""
    if failed := failed_checks(summary):
        doubts = ' Failed checks: "{}".'.format('"; "'.join(failed))
        if summary["worst_case_accuracy"]["value"]:
            doubts += " Do not trust its worst case: the true figure is probably lower."
    if count := summary["inconclusive_images"]:
        doubts += f" {count} images could not be attacked properly, and count as lost."
    return " ".join([doubts, *summary["notes"]])


def subject(name: str) -> str:
    return "Without a defence" if name == NO_DEFENSE else f"With {name}"


def percent(figure: Json) -> str:
    return f"{figure['value']:.0%}"
