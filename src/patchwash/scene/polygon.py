"""Cut a polygon in space into triangles, by clipping ears."""

from collections.abc import Sequence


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
    while len(left) > 2:
        place %= len(left)
        corner = left[place - 1], left[place], left[(place + 1) % len(left)]
        if misses >= len(left) or is_ear(*corner):  # an outline that crosses itself may have none
            triangles.append(corner)
            del left[place]
            misses = 0
        else:
            place, misses = place + 1, misses + 1
    return triangles
