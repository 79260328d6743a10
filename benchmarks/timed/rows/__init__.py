"""Importing a module here registers its rows."""

import sys

from timed.job import ROWS
from timed.rows import attacks, audits, certify, cleaning, models, render, train, worn  # noqa: F401
from timed.rows.cleaning import LIMITS


def chosen(names):
    """The rows whose labels hold one of the names; without names, all but `limits`."""
    rows = [] if names else list(ROWS)
    for name in names:
        found = LIMITS if name == "limits" else [each for each in ROWS if name in each.label]
        if not found:
            sys.exit(f"no row has {name!r} in its label")
        rows += [each for each in found if each not in rows]
    return rows
