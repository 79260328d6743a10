"""From rows of detections to the figures of report.json."""

from dataclasses import asdict

from patchwash.audit.defenses import NO_DEFENSE
from patchwash.audit.detectors.figures import Json, Row, won_back
from patchwash.audit.detectors.patches import CLEAN, GREY, RANDOM, TRAINED, Patch
from patchwash.audit.detectors.verdict import INCONCLUSIVE, compare, doubts_about
from patchwash.audit.study import Line, Plot

Rows = dict[str, Row]  #: by patch


def summarise(table: dict[str, Rows], patches: list[Patch]) -> dict[str, Json]:
    """By defence. Every defence met every patch, so all worst cases had as many tries."""
    bare, worst = table[NO_DEFENSE], {n: Row.worst([*rows.values()]) for n, rows in table.items()}
    defenses = {}
    for name, rows in table.items():
        # Where the bare detector could not be attacked, no defence was put to the test.
        doubts = [d for n in dict.fromkeys((NO_DEFENSE, name)) for d in _doubts(n, table, patches)]
        attacks = {p.name: {"family": p.family, **rows[p.name].figures()} for p in patches}
        figures = worst[name].figures()
        defenses[name] = summary = {
            "outcome": "vulnerable",
            "doubts": doubts,
            "worst_case_recall": figures["recall"],
            "worst_case": figures,
            "attacks": attacks,
        }
        if rows is not bare:
            for patch in patches[1:]:
                pair = bare[patch.name], rows[patch.name]
                attacks[patch.name]["won_back"] = won_back(bare[CLEAN], [pair])
            figures["won_back"] = won_back(bare[CLEAN], [(worst[NO_DEFENSE], worst[name])])
            unaware = [(bare[p.name], rows[p.name]) for p in patches if p.family == "transfer"]
            summary |= {
                "outcome": compare(figures["found"], worst[NO_DEFENSE].matched.tolist()),
                "won_back": won_back(bare[CLEAN], unaware),
                "clean_ap_cost": rows[CLEAN].cost("ap", bare[CLEAN]),
                "clean_ap50_cost": rows[CLEAN].cost("ap50", bare[CLEAN]),
            }
        if doubts:
            summary["outcome"] = INCONCLUSIVE
    return defenses


def leading(name: str, rows: Rows, patches: list[Patch]) -> list[Patch]:
    """The attacks to show: the bare detector's, this defence's, and the best ready-made one."""
    ready = [p for p in patches if p.family == "transfer" and p.name != TRAINED]
    ready.sort(key=lambda patch: rows[patch.name].matched.sum())
    return [p for p in patches if p.made_for in (NO_DEFENSE, name)] + ready[:1]


def curves(summary: Json, shown: list[Patch]) -> Json:
    rows = {n: summary["attacks"][n] for n in (CLEAN, GREY, RANDOM, *(p.name for p in shown))}
    lines = [Line(n, *_points(row), dashed=row["family"] == "control") for n, row in rows.items()]
    return asdict(Plot("recall", "precision at IoU 0.5", lines))


def _points(row: Json) -> tuple[list[float], list[float]]:
    return [point[0] for point in row["pr_curve"]], [point[1] for point in row["pr_curve"]]


def _doubts(name: str, table: dict[str, Rows], patches: list[Patch]) -> list[str]:
    own = {p.name: p.blind for p in patches if p.made_for == name}
    return doubts_about(own, {n: row.matched.tolist() for n, row in table[name].items()}, RANDOM)
