"""YOLO's text: a file to a picture, a line to an object, in shares of the upright picture."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from patchwash.data.label_table import fold_name
from patchwash.data.objects import BoxListing
from patchwash.data.picture_size import read_size
from patchwash.data.text_file import read_text
from patchwash.errors import PatchwashError

_NAMES_FILE = re.compile(r"(?i)(_?classes|labels)\.txt|.*\.(names|labels|ya?ml)")
_PICTURE_FOLDERS = ("images", "jpegimages")


class _Classes(NamedTuple):
    file: Path
    names: list[str]
    keypoints: bool = False  #: follow each box, and would pass for a polygon


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are neither blank nor comments, by number."""
    lines = map(str.strip, read_text(path).split("\n"))
    return {number: line for number, line in enumerate(lines, 1) if line and line[0] != "#"}


def entries_of(folder: Path) -> dict[str, Path]:
    """What a folder holds, by folded name, without hidden files."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return {fold_name(entry.name): entry for entry in entries if entry.name[0] != "."}


def find_label_files(pictures: list[Path]) -> list[Path | None]:
    """Each picture's text file: in the labels/ that mirrors its images/, or else beside it."""
    entries = cache(entries_of)

    @cache
    def label_folders(folder: Path) -> list[Path]:
        mirror = None
        for top in (folder, *folder.parents):
            if top.name.lower() in _PICTURE_FOLDERS:
                mirror = entries(top.parent).get("labels")
                for part in folder.relative_to(top).parts:
                    mirror = mirror and entries(mirror).get(fold_name(part))
                break
        inside, beside = (entries(home).get("labels") for home in (folder, folder.parent))
        return [each for each in (mirror, inside, folder, beside) if each]

    def find(picture: Path) -> Path | None:
        names = [fold_name(f"{name}.txt") for name in (picture.stem, picture.name)]
        found = (entries(f).get(name) for f in label_folders(picture.parent) for name in names)
        return next(filter(None, found), None)

    files = [find(picture) for picture in pictures]
    picture, folder = pictures[0], label_folders(pictures[0].parent)[0]
    strays = [n for n in entries(folder) if n.endswith(".txt") and not _NAMES_FILE.fullmatch(n)]
    if strays and folder != picture.parent and not any(files):
        raise PatchwashError(
            f"no file in {folder} is named after a picture: "
            f"{picture.name} would need {picture.stem}.txt, and there is {strays[0]}"
        )
    return files


def list_yolo(pictures: list[Path], files: list[Path | None], homes: Iterable[Path]) -> BoxListing:
    """A picture without a file is empty. The first of `homes` that names classes is heeded."""
    classes = next(filter(None, map(_find_classes, homes)), None)
    rows = [_read_labels(file, classes) if file else [] for file in files]

    def boxes(index: int) -> np.ndarray:
        corners = np.array([box for _, box in rows[index]]).reshape(-1, 4)
        return read_size(pictures[index]).to_pixels(corners)

    numbered = not classes or classes.names == [*map(str, range(len(classes.names)))]
    return BoxListing(
        source=classes.file if classes and not numbered else next(filter(None, files)).parent,
        paths=pictures,
        class_names=classes.names if classes and not numbered else None,
        labels=[[label for label, _ in row] for row in rows],
        crowd=[[False] * len(row) for row in rows],
        boxes=boxes,
    )


def _find_classes(folder: Path) -> _Classes | None:
    files = [file for name, file in entries_of(folder).items() if _NAMES_FILE.fullmatch(name)]
    found = sorted(filter(None, map(_read_classes, files)), key=lambda each: not each.keypoints)
    for other in found:
        if not other.names:
            raise PatchwashError(f"{other.file} names no classes: list them, or remove the file")
        if other.names != found[0].names:
            raise PatchwashError(
                f"{found[0].file} and {other.file.name} name the classes differently: remove one"
            )
    return found[0] if found else None


def _read_classes(file: Path) -> _Classes | None:
    if file.suffix.lower() not in (".yaml", ".yml"):
        return _Classes(file, list(read_lines(file).values()))
    expected = file.stem.lower() in ("data", "dataset")
    if not expected and b"names" not in file.read_bytes():  # some other program's settings
        return None
    try:
        # This loader keeps every value as text, so a class may be called "no".
        content = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise PatchwashError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict) or "names" not in content:
        return _Classes(file, []) if expected else None
    listed = content["names"]
    if isinstance(listed, dict):
        listed = [listed.get(str(number)) for number in range(len(listed))]
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise PatchwashError(f"{file}: 'names' must be a list, or be numbered from 0 without gaps")
    return _Classes(file, [name.strip() for name in listed], "kpt_shape" in content)


def _read_labels(file: Path, classes: _Classes | None) -> list[tuple[int, tuple[float, ...]]]:
    rows = []
    for number, line in read_lines(file).items():
        try:
            rows.append(_read_line(line, classes))
        except PatchwashError as error:
            raise PatchwashError(f"{file}, line {number}: {error}") from None
    return list(dict.fromkeys(rows))  # a repeated line would be an object that is never found


def _read_line(line: str, classes: _Classes | None) -> tuple[int, tuple[float, ...]]:
    cells = re.split(r",?[\s;]+", line.strip(",;"))
    try:
        # Commas are decimal where something else separates the numbers.
        label, *values = (
            float(cell.replace(",", "."))
            for cell in (cells if len(cells) > 1 else cells[0].split(","))
        )
    except ValueError:
        raise PatchwashError(f"{line[:40]!r} is not like '0 0.5 0.5 0.2 0.4'") from None
    if classes and classes.keypoints:
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise PatchwashError(
            f"{len(values)} numbers follow the class: write the centre's x and y, the width and "
            "the height, or a polygon's points, without a confidence"
        )
    if not (label.is_integer() and 0 <= label < 1e9):
        raise PatchwashError(f"the class must be a whole number from 0, not {label:g}")
    if classes and label >= len(classes.names):
        raise PatchwashError(
            f"class {label:g} is past the {len(classes.names)} in {classes.file}, counted from 0"
        )
    if wrong := [value for value in values if not -0.5 <= value <= 1.5]:
        raise PatchwashError(
            f"{wrong[0]:g} is not a share of the picture: divide pixels by its width and height"
        )
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return int(label), (min(xs), min(ys), max(xs), max(ys))
    x, y, width, height = values
    if abs(x - 0.5) > (1 + abs(width)) / 2 or abs(y - 0.5) > (1 + abs(height)) / 2:
        raise PatchwashError("the box lies wholly outside the picture")
    if min(width, height) < 0:
        raise PatchwashError("the width or height is negative")
    return int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
