"""report.html: one file, with no scripts and nothing to fetch."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

Json = Mapping[str, Any]

_SIZE = (10, 3.6)
_MOST_DOTS = 8


def render_page(report: Json) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("patchwash", "audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals["draw"] = _draw
    if "kind" in report:  # a classifier's report names none
        return environment.get_template(f"{report['kind']}.html").render(**report)
    curves = _curves(report["defenses"], report["settings"])
    return environment.get_template("page.html").render(**report, curves=curves)


def _curves(defenses: Json, settings: Json) -> str | None:
    if not any(each["budget_curve"] for each in defenses.values()):
        return None
    patches = settings["threat"] == "patch"
    figure = Figure(_SIZE, layout="constrained")
    by_attacker, by_budget = figure.subplots(1, 2, sharey=True)
    stages = ("clean_accuracy", "unaware_accuracy", "worst_case_accuracy")
    lines = []
    for defense in defenses.values():
        lines.append(_plot(by_attacker, [0, 1, 2], [defense[stage] for stage in stages]))
        curve = defense["budget_curve"]
        _plot(by_budget, *([point[key] for point in curve] for key in ("budget", "accuracy")))
    by_attacker.set_xticks([0, 1, 2], ["clean", "unaware attacker", "worst case"])
    by_attacker.set(ylabel="accuracy", title="By what the attacker knows")
    _as_shares(by_attacker)
    by_budget.set_xscale("log")
    if patches:
        by_budget.set_xlabel("share of the image attacked")
        by_budget.set_title("By patch area, on a few images that were right")
        by_budget.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        budgets = [point["budget"] for point in curve]
        by_budget.set_xticks(budgets, [f"{budget:.3g}" for budget in budgets])
        by_budget.minorticks_off()
        by_budget.set_xlabel(f"budget ({settings['threat']})")
        by_budget.set_title(f"By budget: one attack, on {curve[0]['accuracy']['n']} images")
    _legend(by_budget, lines, list(defenses))
    return _data_uri(figure)


def _plot(axes: Any, places: list[float], figures: list[Json]) -> Any:
    (line,) = axes.plot(places, [figure["value"] for figure in figures], marker="o")
    low, high = ([figure["interval"][end] for figure in figures] for end in (0, 1))
    axes.fill_between(places, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    return line


def _draw(plots: list[Json]) -> str:
    """A study's plots, side by side."""
    figure = Figure(_SIZE, layout="constrained")
    for axes, plot in zip(figure.subplots(1, len(plots), squeeze=False)[0], plots, strict=True):
        lines = [axes.plot(line["x"], line["y"], _style(line))[0] for line in plot["lines"]]
        axes.set_xlabel(plot["x"], parse_math=False)
        axes.set_ylabel(plot["y"], parse_math=False)
        if plot["shares"]:
            _as_shares(axes)
        _legend(axes, lines, [line["name"] for line in plot["lines"]])
    return _data_uri(figure)


def _style(line: Json) -> str:
    """A line of one point would be invisible without its dot."""
    return "o" * (len(line["x"]) <= _MOST_DOTS) + ("--" if line["dashed"] else "-")


def _as_shares(axes: Any) -> None:
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _legend(axes: Any, lines: list[Any], names: list[str]) -> None:
    for text in axes.legend(lines, names, frameon=False).get_texts():
        text.set_parse_math(False)


def _data_uri(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
