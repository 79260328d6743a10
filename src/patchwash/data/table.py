"""The cells of a CSV file, whichever separator it was saved with."""

import csv
import io
from collections.abc import Callable
from pathlib import Path

from patchwash.data.text_file import read_text
from patchwash.errors import PatchwashError

Rows = dict[int, dict[int, str]]  # the cells that are not blank, by line and column


def read_rows(
    path: Path, plausibility: Callable[[Rows], tuple[int, ...]], separators: str = ",;\t|"
) -> Rows:
    """Split by the separator that gives the most plausible table."""
    text = read_text(path)
    try:
        return max((_split(text, separator) for separator in separators), key=plausibility)
    except csv.Error as error:
        raise PatchwashError(f"cannot read {path}: {error}") from error


def _split(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    for row in reader:
        if cells := {column: cell.strip() for column, cell in enumerate(row) if cell.strip()}:
            rows[reader.line_num] = cells
    return rows
