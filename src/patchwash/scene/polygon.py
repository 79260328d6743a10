"""Cut polygons in space into triangles, by clipping ears."""

from collections.abc import Sequence

import numpy as np

from patchwash.errors import PatchwashError

_MOST_TESTS = 10**7  # of corners against dents: a few seconds
_MOST_CROSSINGS = 8  # each costs a search of all corners, so beyond these the rest is a fan


def triangles_of(points: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """F x 3 rows of `points`, which holds one polygon after another, of so many corners each."""
    starts, firsts = np.cumsum(sizes) - sizes, np.cumsum(sizes - 2) - (sizes - 2)
    triangles = np.repeat(starts, sizes - 2)[:, None] + np.arange(3)
    quads = np.flatnonzero(sizes == 4)
    corners = points[starts[quads, None] + np.arange(4)]
    sides = np.roll(corners, -1, 1) - corners
    turns = np.cross(np.roll(sides, 1, 1), sides)
    areas = turns.sum(1, keepdims=True)
    seen = np.take_along_axis(turns * areas, abs(areas).argmax(2, keepdims=True), 2)
    convex = quads[(seen > 0).all((1, 2))]  # these are cut as `triangulate` would, all at once
    triangles[firsts[convex] + 1] = starts[convex, None] + [0, 2, 3]
    for face in np.setdiff1d(np.flatnonzero(sizes > 3), convex, assume_unique=True):
        cut = triangulate(points[starts[face] :][: sizes[face]].tolist())
        triangles[firsts[face] :][: len(cut)] = starts[face] + np.array(cut)
    return triangles


def triangulate(outline: Sequence[Sequence[float]]) -> list[tuple[int, int, int]]:
    """Indices of the corners, turning the same way as the outline. It may be concave."""
    sides = list(zip(outline, [*outline[1:], outline[0]], strict=True))
    areas = [sum(a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for a, b in sides) for k in range(3)]
    axis = max(range(3), key=lambda k: abs(areas[k]))
    flat = [complex(point[axis - 2], point[axis - 1]) for point in outline]

    def turn(a: int, b: int, c: int) -> float:
        return ((flat[b] - flat[a]).conjugate() * (flat[c] - flat[a])).imag * areas[axis]

    def is_ear(a: int, b: int, c: int) -> bool:
        others = (p for p in dents if flat[p] not in (flat[a], flat[b], flat[c]))
        inside = (min(turn(a, b, p), turn(b, c, p), turn(c, a, p)) >= 0 for p in others)
        return turn(a, b, c) >= 0 and not any(inside)

    left, triangles, place, misses = list(range(len(flat))), [], 1, 0
    dents = [k for k in left if turn(k - 1, k, (k + 1) % len(left)) <= 0]
    if len(left) * len(dents) > _MOST_TESTS:
        raise PatchwashError(f"a concave face has {len(left)} corners: export it as triangles")
    crossings = 0
    while len(left) > 2:
        place %= len(left)
        corner = left[place - 1], left[place], left[(place + 1) % len(left)]
        crossings += (stuck := misses >= len(left))  # an outline that crosses itself has no ear
        if stuck or crossings > _MOST_CROSSINGS or is_ear(*corner):
            triangles.append(corner)
            del left[place]
            misses = 0
        else:
            place, misses = place + 1, misses + 1
    return triangles
