"""From rows of detections to the figures of report.json."""

from dataclasses import asdict

from patchwash.attacks.named_defense import NO_DEFENSE
from patchwash.audit.detectors import summary
from patchwash.audit.detectors.patches.figures import Row
from patchwash.audit.detectors.patches.wardrobe import CLEAN, GREY, RANDOM, Patch
from patchwash.audit.report import Json
from patchwash.audit.study import Line, Plot

Rows = dict[str, Row]  #: by patch


def summarise(table: dict[str, Rows], patches: list[Patch]) -> dict[str, Json]:
    def doubts_of(name: str, outcome: str) -> list[str]:
        # Where the bare detector could not be attacked, no defence was put to the test.
        tested = dict.fromkeys((NO_DEFENSE, name))
        return [d for each in tested for d in summary.weak_attacks(each, table, patches, RANDOM)]

    worst = {name: Row.worst([*rows.values()]) for name, rows in table.items()}
    defenses = summary.summarise(table, worst, patches, doubts_of)
    for name, each in defenses.items():
        each["curves"] = _curves(each["attacks"], summary.leading(name, table, patches))
        for measure in ("ap", "ap50") if name != NO_DEFENSE else ():
            cost = table[name][CLEAN].cost(measure, table[NO_DEFENSE][CLEAN])
            each[f"clean_{measure}_cost"] = cost
    return defenses


def _curves(attacks: Json, shown: list[Patch]) -> Json:
    rows = {name: attacks[name] for name in (CLEAN, GREY, RANDOM, *(p.name for p in shown))}
    lines = [Line(n, *_points(row), dashed=row["family"] == "control") for n, row in rows.items()]
    return asdict(Plot("recall", "precision at IoU 0.5", lines))


def _points(row: Json) -> tuple[list[float], list[float]]:
    return [point[0] for point in row["pr_curve"]], [point[1] for point in row["pr_curve"]]
