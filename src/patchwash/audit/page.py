"""report.html: one file, with no scripts and nothing to fetch."""

import jinja2

from patchwash.audit import plots
from patchwash.audit.report import Json


def render_page(report: Json) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("patchwash", "audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals["plots"] = plots
    name = report.get("kind", "page")  # a classifier's report names none
    return environment.get_template(f"{name}.html").render(**report)
