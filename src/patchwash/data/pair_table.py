"""CSV files of measured pairs: a point or a colour before, and the same one after."""

import re
from collections.abc import Sequence
from pathlib import Path

from patchwash.data.table import Rows, read_rows
from patchwash.errors import PatchwashError

_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE)
_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2},\d{3}")
_COLOUR = re.compile(r"#?[0-9a-f]{6}|#[0-9a-f]{3}", re.IGNORECASE)
_AFTER = {"'", "prime", "worn", "warped", "dst", "to", "after", "measured", "printed", "out"}
_BEFORE = {"flat", "digital", "src", "source", "from", "before", "original", "in"}
_SUMMARY = re.compile(r"(grand |sub)?totals?|sum|mean|average", re.IGNORECASE)


class PairTable:
    """Rows of values, below any title and header. `example` shows a good row in messages."""

    def __init__(self, path: str | Path, example: str) -> None:
        self.path, self.example = Path(path), example
        if not self.path.is_file():
            raise PatchwashError(f"there is no file {path}")
        rows = read_rows(self.path, _plausibility, ",;\t| ")
        first = next((line for line, row in rows.items() if _is_data(row)), None)
        if first is None:
            raise PatchwashError(f"{path} has no rows like {example}: save it as CSV in UTF-8")
        above = [row for n, row in rows.items() if n < first and len(row) >= _values(rows[first])]
        # A row of units, under the headings, repeats itself.
        named = [row for row in above if len(row) == len(set(row.values()))] or above
        self.header = named[-1] if named else {}
        self.body = {
            line: row
            for line, row in rows.items()
            if line >= first and row != self.header and not _is_note(row)
        }
        self.columns = sorted(
            {c for row in self.body.values() for c, cell in row.items() if _is_value(cell)}
        )
        self._check_rows()

    def _check_rows(self) -> None:
        for line, row in self.body.items():
            if self.header and max(row) > max(self.header) and _is_value(row[max(row)]):
                raise PatchwashError(
                    f"{self.path}, line {line}: {row[max(row)]!r} is under no heading: "
                    "name its column, and write decimals with a point"
                )

    def headed(self, *words: str) -> list[int]:
        """The columns whose heading has one of these words."""
        return [column for column, cell in self.header.items() if _words(cell) & set(words)]

    def paired(self, axes: Sequence[Sequence[str]], besides: Sequence[int] = ()) -> list[int]:
        """Each axis' column before, then each one's after: by the headings, or else in order."""
        pairs = [self.headed(*names) for names in axes]
        if all(len(pair) == 2 for pair in pairs):
            return [
                column for side in zip(*map(self.ordered, pairs), strict=True) for column in side
            ]
        columns = [column for column in self.columns if column not in besides]
        if len(columns) != 2 * len(axes):
            raise PatchwashError(
                f"{self.path} has {len(columns)} columns of numbers: "
                f"keep to the columns {self.example} or head them so"
            )
        return self.ordered(columns)

    def ordered(self, columns: Sequence[int]) -> list[int]:
        """Those that the headings call "before" first, those called "after" last."""

        def lateness(column: int) -> tuple[int, list[str]]:
            words = _words(self.header.get(column, ""))
            numbers = sorted(filter(str.isdigit, words)) if len(columns) == 2 else []
            return bool(words & _AFTER) - bool(words & _BEFORE), numbers

        return sorted(columns, key=lateness)

    def cells(self, column: int) -> list[str]:
        return self._matching(column, re.compile(r".+", re.DOTALL), "a value")

    def numbers(self, columns: Sequence[int]) -> list[list[float]]:
        """One list for each row."""
        cells = [self._matching(column, _NUMBER, "a number") for column in columns]
        rows = list(zip(*cells, strict=True))
        lines = zip(self.body, rows, strict=True)
        commas = [(line, cell) for line, row in lines for cell in row if "," in cell]
        points = any("." in cell for row in rows for cell in row)
        if commas and (points or all(_THOUSANDS.fullmatch(cell) for _, cell in commas)):
            raise PatchwashError(
                f"{self.path}, line {commas[0][0]}: the comma in {commas[0][1]!r} is ambiguous: "
                "use a point as the decimal mark, and no thousands separator"
            )
        plain = str.maketrans(",\u2212", ".-")
        return [[float(cell.translate(plain)) for cell in row] for row in rows]

    def colour_columns(self) -> list[int]:
        """The columns that mostly hold hex colours."""
        return [
            column
            for column in self.columns
            if 2 * sum(bool(_COLOUR.fullmatch(row.get(column, ""))) for row in self.body.values())
            > len(self.body)
        ]

    def colours(self, column: int) -> list[list[int]]:
        """Hex colours as red, green and blue in 0..255."""
        codes = [cell.lstrip("#") for cell in self._matching(column, _COLOUR, "a hex colour")]
        codes = [code if len(code) == 6 else "".join(2 * c for c in code) for code in codes]
        return [list(bytes.fromhex(code)) for code in codes]

    def _matching(self, column: int, form: re.Pattern[str], what: str) -> list[str]:
        for line, row in self.body.items():
            if not form.fullmatch(row.get(column, "")):
                found = repr(row[column]) if column in row else "a blank"
                raise PatchwashError(
                    f"{self.path}, line {line}: column {column + 1} needs {what}, not {found}"
                )
        return [row[column] for row in self.body.values()]


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _COLOUR.fullmatch(cell))


def _values(row: dict[int, str]) -> int:
    return sum(map(_is_value, row.values()))


def _is_data(row: dict[int, str]) -> bool:
    """A row with a typing error counts too, or it would be dropped as a title."""
    coloured = any(cell[0] == "#" and _COLOUR.fullmatch(cell) for cell in row.values())
    return len(row) > 1 and (_values(row) > 1 or coloured) and not _is_note(row)


def _is_note(row: dict[int, str]) -> bool:
    start = next(iter(row.values()))
    if _is_value(start):
        return False
    if start.split()[0] == "#" or _SUMMARY.fullmatch(start):
        return True
    return (start[0].isalpha() or start[0] == "#") and not _values(row)


def _plausibility(rows: Rows) -> tuple[int, int]:
    """The right separator sets values apart, and leaves little else."""
    data = [row for row in rows.values() if _is_data(row)]
    return len(data), sum(2 * _values(row) - len(row) for row in data)


def _words(heading: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub("[\u2019\u2032]", "'", heading))
    return set(re.findall(r"[a-z]+|\d+|'", spaced.lower()))
