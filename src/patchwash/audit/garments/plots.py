"""Recall against azimuth, as a polar plot, and against distance."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from patchwash.audit.detectors.figures import Json

_HOLE = 0.25  # at the middle, so that a recall of 0 is a ring and not a point


def recall_plots(rows: dict[str, Json], azimuths: list[float], distances: list[float]) -> str:
    """A PNG's data URI."""
    figure = Figure((10, 4.2), layout="constrained")
    around: Any = figure.add_subplot(1, 2, 1, polar=True)
    away, turns, lines = figure.add_subplot(1, 2, 2), np.radians([*azimuths, 360]), []
    for number, row in enumerate(rows.values()):
        control = row["family"] in ("clean", "control")
        # Lines often coincide, so each is narrower than those under it.
        style = {"color": f"C{number}", "linewidth": max(1.2, 4 - number), "marker": "o"}
        style |= {"linestyle": "--" if control else "-", "markersize": max(3, 6 - number)}
        _plot(around, turns, row["by_azimuth"] + row["by_azimuth"][:1], style, 20)
        lines.append(_plot(away, np.array(distances), row["by_distance"], style, 1))
    around.set(theta_zero_location="S", rorigin=-_HOLE, rlim=(0, 1.05), rticks=[0, 0.5, 1])
    around.set_thetagrids([0, 90, 180, 270], ["front, 0°", "90°", "back, 180°", "270°"])
    around.set_rlabel_position(135)
    around.set_title("Recall by azimuth")
    away.set(xlabel="metres", xticks=distances, ylim=(-0.03, 1.03), title="Recall by distance")
    away.spines[["top", "right"]].set_visible(False)
    for axes in (around, away):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend = figure.legend(lines, list(rows), loc="outside lower center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _plot(axes: Any, places: np.ndarray, figures: list[Json], style: Json, between: int) -> Any:
    """With points in `between`, or a polar line would cut corners and seem to dip."""
    fine = np.interp(np.arange(0, len(places) - 1 + 1e-9, 1 / between), range(len(places)), places)
    columns = np.array([[each["value"], *each["interval"]] for each in figures]).T
    value, low, high = (np.interp(fine, places, column) for column in columns)
    axes.fill_between(fine, low, high, color=style["color"], alpha=0.08, linewidth=0)
    return axes.plot(fine, value, markevery=between, **style)[0]
