"""The report's plots. Names go in a legend of the page's own, so users' text is never drawn."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from patchwash.audit.report import Json

_SIZE = (10, 3.6)
_MOST_DOTS = 8
_HOLE = 0.25  # at the middle of a polar plot, so that a recall of 0 is a ring and not a point


@dataclass(frozen=True)
class Picture:
    uri: str
    legend: dict[str, Json]  #: each line's style, by its name


def accuracy_curves(defenses: Json, settings: Json) -> Picture | None:
    if not any(each["budget_curve"] for each in defenses.values()):
        return None
    figure, styles = Figure(_SIZE, layout="constrained"), _styles(dict.fromkeys(defenses, False))
    by_attacker, by_budget = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.1})
    stages = ("clean_accuracy", "unaware_accuracy", "worst_case_accuracy")
    for name, defense in defenses.items():
        _with_band(by_attacker, [0, 1, 2], [defense[stage] for stage in stages], styles[name])
        if curve := defense["budget_curve"]:
            budgets, figures = ([point[key] for point in curve] for key in ("budget", "accuracy"))
            _with_band(by_budget, budgets, figures, styles[name])
    by_attacker.set_xticks([0, 1, 2], ["clean", "unaware attacker", "worst case"])
    by_attacker.set(ylabel="accuracy", title="By what the attacker knows")
    _as_shares(by_attacker)
    by_budget.set_xscale("log")
    by_budget.minorticks_off()
    if settings["threat"] == "patch":
        by_budget.set_xticks(budgets, [f"{round(100 * budget, 1):g}%" for budget in budgets])
        by_budget.set_xlabel("share of the image attacked")
        by_budget.set_title("By patch area, on a few images that were right")
    else:
        levels = 255 if "/255" in settings["changes"] else 1
        by_budget.set_xticks(budgets, [f"{levels * budget:.3g}" for budget in budgets])
        by_budget.set_xlabel("budget" + ", in 255ths" * (levels > 1))
        by_budget.set_title(f"By budget: one attack, on {figures[0]['n']} images")
    return _picture(figure, styles)


def side_by_side(plots: list[Json]) -> Picture:
    """Each is a `study.Plot`."""
    figure = Figure(_SIZE, layout="constrained")
    styles = _styles({line["name"]: line["dashed"] for plot in plots for line in plot["lines"]})
    for axes, plot in zip(figure.subplots(1, len(plots), squeeze=False)[0], plots, strict=True):
        for line in plot["lines"]:
            dots = "o" * (len(line["x"]) <= _MOST_DOTS)  # a line of one point is only its dot
            axes.plot(line["x"], line["y"], marker=dots, **styles[line["name"]])
        axes.set(xlabel=plot["x"], ylabel=plot["y"])
        if plot["shares"]:
            _as_shares(axes)
    return _picture(figure, styles)


def recall_plots(defense: Json, settings: Json) -> Picture:
    """A garment audit's recall against azimuth, as a polar plot, and against distance."""
    rows = {name: defense["attacks"][name] for name in defense["shown"]}
    styles = _styles({name: row["family"] in ("clean", "control") for name, row in rows.items()})
    figure, distances = Figure(_SIZE, layout="constrained"), settings["distances"]
    around: Any = figure.add_subplot(1, 2, 1, polar=True)
    away, turns = figure.add_subplot(1, 2, 2), np.radians([*settings["azimuths"], 360])
    for name, row in rows.items():
        _with_band(around, turns, row["by_azimuth"] + row["by_azimuth"][:1], styles[name], 20)
        _with_band(away, distances, row["by_distance"], styles[name])
    around.set(theta_zero_location="S", rorigin=-_HOLE, rlim=(0, 1.05), rticks=[0, 0.5, 1])
    around.set_thetagrids([0, 90, 180, 270], ["front, 0°", "90°", "back, 180°", "270°"])
    around.set_rlabel_position(135)
    around.set_title("Recall by azimuth")
    around.yaxis.set_major_formatter(PercentFormatter(1))
    away.set(xlabel="metres", xticks=distances, title="Recall by distance")
    _as_shares(away)
    return _picture(figure, styles)


def _styles(dashed: dict[str, bool]) -> dict[str, Json]:
    """Lines often coincide, so each is narrower than those under it."""
    widths = np.linspace(min(4, 1 + 0.7 * len(dashed)), 1.3, len(dashed))
    return {
        name: {
            "color": to_hex(f"C{number}"),
            "linestyle": "dashed" if dashed[name] else "solid",
            "linewidth": width,
            "markersize": 2 + 1.5 * width,
        }
        for number, (name, width) in enumerate(zip(dashed, widths, strict=True))
    }


def _with_band(axes: Any, places: Any, figures: list[Json], style: Json, between: int = 1) -> None:
    """With points in `between`, or a polar line would cut corners and seem to dip."""
    fine = np.interp(np.arange(0, len(places) - 1 + 1e-9, 1 / between), range(len(places)), places)
    columns = np.array([[each["value"], *each["interval"]] for each in figures]).T
    value, low, high = (np.interp(fine, places, column) for column in columns)
    axes.fill_between(fine, low, high, color=style["color"], alpha=0.1, linewidth=0)
    axes.plot(fine, value, marker="o", markevery=between, **style)


def _as_shares(axes: Any) -> None:
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _picture(figure: Figure, styles: dict[str, Json]) -> Picture:
    for axes in figure.axes:
        if axes.name != "polar":
            axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return Picture("data:image/png;base64," + base64.b64encode(file.getvalue()).decode(), styles)
