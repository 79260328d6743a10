"""labels.csv, as spreadsheets save it."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath

from patchwash.data.listing import Listing
from patchwash.data.pictures import PICTURE_ENDINGS, find_pictures, read_rgb
from patchwash.data.table import Rows, read_rows
from patchwash.errors import PatchwashError

_FILE_HEADING = re.compile(r"(file|image|img|photo|picture)?(file|name|filename|path|id)?")
# In order of preference. "Target" is not here: beside other columns it is often an attack's.
_LABEL_HEADINGS = (
    re.compile(r"(true|actual)(label|class)|groundtruth"),
    re.compile(r"labels?"),
    re.compile(r"(label|class|category)(id|idx|index|number)|class|category"),
    re.compile(r"(label|class|category)name|synset|wnid"),
)


def list_table(path: Path) -> Listing:
    rows = read_rows(path, _plausibility)
    header, body, file_column = _find_body(path, rows)
    label_column = _find_label_column(path, header, body, file_column)
    pictures = PictureFinder(path.parent)
    lines, files, labels = [], [], []
    for line, row in body.items():
        where = f"{path}, line {line}"
        if file_column not in row:
            raise PatchwashError(f"{where}: the file name is blank")
        if label_column not in row:
            raise PatchwashError(f"{where}: {row[file_column]!r} has no label")
        if header and max(row) > max(header) and max(header) == label_column:
            raise PatchwashError(
                f"{where}: {row[max(row)]!r} is under no heading: name its column, "
                "or put quotes around a label that holds the separator"
            )
        lines.append(line)
        files.append(pictures.find(row[file_column], where))
        labels.append(row[label_column])
    return Listing(
        names=files,
        labels=labels,
        read=lambda index: read_rgb(path.parent / files[index]),
        where=lambda index: f"{path}, line {lines[index]}",
    )


def _plausibility(rows: Rows) -> tuple[int, int, int]:
    """The right separator sets file names and headings apart, beside something else."""
    wide = [row for row in rows.values() if len(row) > 1]
    named = sum(any(map(_is_picture, row.values())) for row in wide)
    return sum(bool(_label_columns(row)) for row in wide[:20]), named, len(wide)


def _is_picture(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in PICTURE_ENDINGS


def _headed(row: dict[int, str], pattern: re.Pattern[str]) -> list[int]:
    words = {column: re.sub(r"[\W_]", "", cell.lower()) for column, cell in row.items()}
    return [column for column, word in words.items() if word and pattern.fullmatch(word)]


def _label_columns(header: dict[int, str]) -> list[int]:
    return next(filter(None, (_headed(header, pattern) for pattern in _LABEL_HEADINGS)), [])


def _find_body(path: Path, rows: Rows) -> tuple[dict[int, str], Rows, int]:
    """The header, if any; the rows of data, without titles and notes; the column of files."""
    wide = {line: row for line, row in rows.items() if len(row) > 1}
    named = [(n, c) for n, row in rows.items() for c, cell in row.items() if _is_picture(cell)]
    with_endings = any(line in wide for line, _ in named)
    if with_endings:
        counts = Counter(column for _, column in named)
        columns = [column for column, count in counts.items() if count == max(counts.values())]
        first = next(line for line, column in named if column in columns)
        # Known headings win, or a mistyped first entry would pass for the header.
        above = [line for line in wide if line < first]
        top = max([line for line in above if _label_columns(wide[line])] or above, default=0)
        header = wide.get(top, {})
        columns = [c for c in _headed(header, _FILE_HEADING) if c in columns] or columns
        top = top or first - 1
    else:  # file names without endings are known only by their heading
        top = next((line for line, row in wide.items() if _headed(row, _FILE_HEADING)), 0)
        header = wide.get(top, {})
        columns = _headed(header, _FILE_HEADING)
        columns = [c for c in columns if header[c].lower() != "id"] or columns

    def is_note(row: dict[int, str]) -> bool:
        lone = list(row) == [0] and with_endings and not _is_picture(row[0]) and " " in row[0]
        return lone or row == header or (row.get(0, "").startswith("#") and len(row) == 1)

    body = {line: row for line, row in rows.items() if line > top and not is_note(row)}
    if not columns or not body:
        raise PatchwashError(
            f"{path} has no rows like 'photo.jpg,3': list a file and a label on each line, "
            "and save as CSV in UTF-8"
        )
    if len(columns) > 1:
        raise PatchwashError(f"{path} has several columns of files: head only one of them 'file'")
    return header, body, columns[0]


def _find_label_column(path: Path, header: dict[int, str], body: Rows, file_column: int) -> int:
    others = {column: cell for column, cell in header.items() if column != file_column}
    columns = _label_columns(others) or list(others)
    columns = columns or sorted({c for row in body.values() for c in row} - {file_column})
    if len(columns) != 1:
        found = ", ".join(repr(header[c]) if c in header else f"column {c + 1}" for c in columns)
        raise PatchwashError(
            f"{path}: cannot tell which column holds the labels ({found or 'there is no other'}): "
            "head exactly one 'label'"
        )
    return columns[0]


class PictureFinder:
    """Finds a file by its path, or by a tail of it in any case, with or without the ending."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.by_name: dict[str, list[str]] | None = None

    def find(self, cell: str, where: str) -> str:
        name = PurePosixPath(cell.replace("\\", "/")).as_posix()
        if os.path.isfile(self.folder / name):  # noqa: PTH113 (pathlib fails on a long name)
            return name
        if self.by_name is None:
            self.by_name = defaultdict(list)
            for path in find_pictures(self.folder):
                for key in (path.name, path.stem):
                    self.by_name[fold_name(key)].append(path.relative_to(self.folder).as_posix())
        wanted = fold_name(name).split("/")
        # Folders must agree as far as both paths go: another class's 1.jpg is another picture.
        found = [
            file
            for file in self.by_name[wanted[-1]]
            if all(map(str.__eq__, fold_name(file).split("/")[-2::-1], wanted[-2::-1]))
        ]
        if not found:
            raise PatchwashError(f"{where}: there is no picture {cell!r} in {self.folder}")
        if len(found) > 1:
            raise PatchwashError(
                f"{where}: {cell!r} could be {found[0]} or {found[1]}: write its whole path"
            )
        return found[0]


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
