"""The points and faces in an OBJ file's tidied text, parsed many lines at a time."""

import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from patchwash.errors import PatchwashError
from patchwash.scene.polygon import triangles_of

_KINDS = ("v", "vt", "vn")  # in the order of a corner's indices
_RUN = re.compile(r"\n(v[tn]?|f|usemtl)(?!\S).*(?:\n\1(?!\S).*)*+")
_ABSENT = -1


class Part(NamedTuple):
    """The triangles of one material. The tables are the whole file's."""

    corners: np.ndarray  #: F x 3 x 3: each corner's rows of the vertices, UVs and normals
    vertices: np.ndarray  #: V x 3, or V x 6 with colours
    uvs: np.ndarray | None  #: if every corner has one
    normals: np.ndarray | None


def read_parts(text: str) -> dict[str, Part]:
    """By the material's name."""
    points: dict[str, list[str]] = {kind: [] for kind in _KINDS}
    runs, material = defaultdict(list), ""
    for run in _RUN.finditer("\n" + text):
        lines, key = run[0], run[1]
        if key == "f":
            runs[material].append((lines.replace("\nf", "\n"), [*map(len, points.values())]))
        elif key == "usemtl":
            material = lines.rpartition("\n")[2].partition(" ")[2]
        else:
            points[key] += lines[1:].split("\n")

    @cache
    def width(kind: str) -> int:
        return min((line.count(" ") for line in points[kind]), default=3)

    @cache
    def table(kind: str, columns: int) -> np.ndarray:
        return np.loadtxt(points[kind], comments=None, usecols=range(1, columns + 1), ndmin=2)

    if not runs:
        raise PatchwashError("it has no faces")
    if width("v") < 3:
        raise PatchwashError("a vertex is not three finite numbers")
    parts = {}
    for name, own in runs.items():
        corners, sizes = _polygons(*zip(*own, strict=True))
        vertices = table("v", 6 if width("v") >= 6 else 3)
        if not np.isfinite(outlines := vertices[corners[:, 0], :3]).all():
            raise PatchwashError("a vertex is not three finite numbers")
        has_uvs, has_normals = ((corners[:, place] != _ABSENT).all() for place in (1, 2))
        parts[name] = Part(
            corners.take(triangles_of(outlines, sizes), 0),
            vertices,
            table("vt", 2) if has_uvs else None,
            table("vn", 3) if has_normals and width("vn") >= 3 else None,
        )
    return parts


def _polygons(runs: tuple[str, ...], known: tuple[list[int], ...]) -> tuple[np.ndarray, np.ndarray]:
    """C x 3 rows for the corners of all faces in turn, and each face's number of corners.

    `known` counts the points of each kind before a run. A negative index counts back from there.
    """
    text = "".join(runs)
    letters = np.frombuffer(text.encode(), np.uint8)
    gaps = np.flatnonzero((letters == ord(" ")) | (letters == ord("/")) | (letters == ord("\n")))
    marks = letters[gaps]
    starts, lines = (np.flatnonzero(marks == ord(mark)) for mark in " \n")
    sizes = np.diff(starts.searchsorted(lines), append=len(starts))
    if sizes.min() < 3:
        raise PatchwashError("a face has fewer than three corners: is the file cut short?")
    written = np.diff(gaps, append=len(letters)) > 1
    numbers = np.zeros(len(gaps), np.int64)
    words = text.replace("/", " ").replace("\n", "")
    numbers[written] = np.loadtxt([words], np.int64, comments=None, ndmin=1)

    # A corner's indices follow its space and the slashes straight after that.
    firsts = np.cumsum([0, *(run.count(" ") for run in runs)])
    marks, corners = np.append(marks, [0, 0]), np.full((len(starts), 3), _ABSENT)
    reached = np.ones(len(starts), bool)
    for place, kind in enumerate(_KINDS):
        if place:
            reached &= marks[starts + place] == ord("/")
        given = np.flatnonzero(reached)
        given = given[written[starts[given] + place]] if place else given
        index = numbers[starts[given] + place]
        count = np.repeat([each[place] for each in known], np.diff(firsts))[given]
        if len(stray := index[(index == 0) | (index > count) | (index < -count)]):
            raise PatchwashError(f"a face uses {kind} {stray[0]}, which is missing")
        corners[given, place] = np.where(index > 0, index - 1, count + index)
    return corners, sizes
