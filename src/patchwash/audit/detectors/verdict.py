"""The sentences that the findings on patches and on garments share."""

from patchwash.audit.report import Json
from patchwash.audit.verdict import percent, subject


def inconclusive(name: str, summary: Json) -> str:
    return (
        f"{subject(name)}, the result is inconclusive: {'; '.join(summary['doubts'])}. The "
        f"worst-case recall of {percent(summary['worst_case_recall'])} is no evidence of "
        "robustness. A stronger preset or more photos may settle it."
    )


def worst_case(name: str, defended: Json, bare: Json, outcome: str) -> str:
    if defended["doubts"]:
        return inconclusive(name, defended)
    with_it, without = (percent(each["worst_case_recall"]) for each in (defended, bare))
    return (
        f"Against an attacker who knows it, {name} {outcome} (recall {with_it} with it, "
        f"{without} without)."
    )
