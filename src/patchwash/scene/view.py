"""A pinhole camera: where it stands, and the picture that it takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from patchwash.errors import PatchwashError, check_at_least

FIELD_OF_VIEW = 40.0


@dataclass(frozen=True)
class View:
    """Make one with `orbit` or `pinhole`. Equal views hash alike, so that they can be cached."""

    #: 3 x 3, to pixels whose centres lie at whole numbers
    intrinsics: tuple[tuple[float, ...], ...]
    #: 3 x 4, from the world to the camera, whose x runs right, y down and z ahead
    pose: tuple[tuple[float, ...], ...]
    size: tuple[int, int]  #: height and width
    near: float  #: whatever is closer along z is cut away

    @classmethod
    def pinhole(
        cls,
        intrinsics: ArrayLike,
        rotation: ArrayLike,
        translation: ArrayLike,
        size: int | Sequence[int],
        near: float = 0.01,
    ) -> Self:
        """OpenCV's convention: a point X is seen at `intrinsics @ (rotation @ X + translation)`."""
        lens, turn, move = (np.asarray(a, float) for a in (intrinsics, rotation, translation))
        if lens.shape != (3, 3) or turn.shape != (3, 3) or move.size != 3:
            raise PatchwashError("intrinsics and rotation must be 3 x 3, and translation 3 numbers")
        pose = np.column_stack([turn, move.ravel()])
        if not (np.isfinite(lens).all() and np.isfinite(pose).all()):
            raise PatchwashError("the camera holds NaN or infinite numbers")
        if lens[2].tolist() != [0, 0, 1] or min(lens[0, 0], lens[1, 1]) <= 0:
            raise PatchwashError("intrinsics must be [[fx, s, cx], [0, fy, cy], [0, 0, 1]], f > 0")
        if not np.allclose(turn @ turn.T, np.eye(3), atol=1e-2):
            raise PatchwashError("rotation must be orthonormal")
        if not near > 0:
            raise PatchwashError(f"near must be above 0, not {near}")
        return cls(_rows(lens), _rows(pose), _height_and_width(size), near)

    @classmethod
    def orbit(
        cls,
        azimuth: float,
        elevation: float,
        distance: float,
        size: int | Sequence[int],
        target: Sequence[float] = (0.0, 0.0, 0.0),
        field_of_view: float = FIELD_OF_VIEW,
        shift: tuple[float, float] = (0.0, 0.0),
    ) -> Self:
        """Look at `target` from +z at azimuth 0, from +x at 90, and from above at elevation 90.

        Angles are in degrees, and the field of view spans the picture's short side. `shift` moves
        the target right and down from the picture's centre, in shares of its width and height.
        """
        if not (math.isfinite(azimuth) and math.isfinite(elevation)):
            raise PatchwashError(f"angles must be finite, not {azimuth} and {elevation}")
        if not 0 < distance < math.inf:
            raise PatchwashError(f"distance must be above 0 and finite, not {distance}")
        if not 0 < field_of_view < 180:
            raise PatchwashError(f"field_of_view must be between 0 and 180, not {field_of_view}")
        around, up = math.radians(azimuth % 360), math.radians(elevation)
        right = np.array([math.cos(around), 0, -math.sin(around)])
        back = np.array([-right[2] * math.cos(up), math.sin(up), right[0] * math.cos(up)])
        rotation = np.stack([right, np.cross(right, back), -back])
        height, width = _height_and_width(size)
        focal = min(height, width) / 2 / math.tan(math.radians(field_of_view) / 2)
        x, y = width * (0.5 + shift[0]) - 0.5, height * (0.5 + shift[1]) - 0.5
        translation = np.array([0, 0, distance]) - rotation @ np.asarray(target, float)
        lens = np.array([[focal, 0, x], [0, focal, y], [0, 0, 1]])
        return cls.pinhole(lens, rotation, translation, size, near=distance / 100)


def _rows(matrix: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix.tolist()))


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    check_at_least(1, size=min(height, width))
    return int(height), int(width)
