"""An audit's result."""

import json
import os
from pathlib import Path
from typing import Any

from patchwash.data.atomic import atomic_path, remove_partials, write_atomically
from patchwash.errors import PatchwashError
from patchwash.version import __version__

Json = dict[str, Any]

FILES = "report.json", "report.html"
#: What every report begins with.
STAMP = {"format_version": 1, "patchwash": __version__}


def failed_checks(defense: Json) -> list[str]:
    return [check["name"] for check in defense["checks"] if check["status"] == "failed"]


class Report(Json):
    """The contents of report.json, as docs/audit.md describes them."""

    def __str__(self) -> str:
        return "\n".join(self["verdict"])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write report.json and a self-contained report.html."""
        from patchwash.audit.page import render_page

        page = render_page(self).encode(errors="replace")
        data, html = (Path(folder, name).expanduser() for name in FILES)
        remove_partials([data, html])
        # Neither replaces an old file before both are whole, so a full disk leaves a matching pair.
        with atomic_path(data) as partial:
            partial.write_bytes(json.dumps(self, indent=1).encode())
            write_atomically(html, page)

    def shortfalls(self, least: float) -> list[str]:
        """Why the defences, or the bare model if there are none, do not keep this worst case."""
        measure = "recall" if "kind" in self else "accuracy"
        if not 0 <= least <= 1:
            raise PatchwashError(f"the least {measure} must lie in [0, 1], not {least}")
        defenses = list(self["defenses"].items())
        reasons = []
        for name, defense in defenses[1:] or defenses:
            worst = defense[f"worst_case_{measure}"]["value"]
            if worst < least:
                reasons.append(f"{name}: worst-case {measure} {worst:.1%} is under {least:.1%}")
            elif "kind" in self:
                if defense["doubts"]:
                    reasons.append(f"{name}: inconclusive: {'; '.join(defense['doubts'])}")
            elif least and not self["settings"]["differentiable"]:
                reasons.append(f"{name}: a black box cannot be shown to keep {least:.1%}")
            elif least and (failed := failed_checks(defense)):
                reasons.append(
                    f"{name}: {worst:.1%} cannot be trusted; failed: {'; '.join(failed)}"
                )
        return reasons
