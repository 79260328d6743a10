"""report.html: one file, with no scripts and nothing to fetch."""

import base64
import io
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

Json = Mapping[str, Any]


def render_page(report: Json) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(**report, curves=_curves(report["defenses"]))


def _curves(defenses: Json) -> str | None:
    if not any(each["budget_curve"] for each in defenses.values()):
        return None
    figure = Figure((10, 3.6), layout="constrained")
    by_attacker, by_area = figure.subplots(1, 2, sharey=True)
    stages = ("clean_accuracy", "unaware_accuracy", "worst_case_accuracy")
    lines = []
    for defense in defenses.values():
        lines.append(_plot(by_attacker, [0, 1, 2], [defense[stage] for stage in stages]))
        curve = defense["budget_curve"]
        _plot(by_area, [point["area"] for point in curve], [point["accuracy"] for point in curve])
    by_attacker.set_xticks([0, 1, 2], ["clean", "unaware attacker", "worst case"])
    by_attacker.set(ylabel="accuracy", ylim=(-0.03, 1.03), title="By what the attacker knows")
    by_attacker.yaxis.set_major_formatter(PercentFormatter(1))
    by_area.set(xscale="log", xlabel="share of the image attacked")
    by_area.set_title("By patch area, on a few images that were right")
    by_area.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for text in by_area.legend(lines, list(defenses), frameon=False).get_texts():
        text.set_parse_math(False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _plot(axes: Any, places: list[float], figures: list[Json]) -> Any:
    (line,) = axes.plot(places, [figure["value"] for figure in figures], marker="o")
    low, high = ([figure["interval"][end] for figure in figures] for end in (0, 1))
    axes.fill_between(places, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)
    return line
