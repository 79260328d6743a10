"""A triangle mesh that has one shape for each build, and keeps its skinning when it is cut."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from patchwash.scene.figure_file import BUILDS

SHAPES = 1 + len(BUILDS)  # the template comes first; every landmark is measured on it
_SNAP = 0.06  # a cut this near an edge's end goes through that end, and leaves no sliver


@dataclass(frozen=True)
class Surface:
    rows: np.ndarray  #: for each vertex, its place in every shape and then its bones' weights
    faces: np.ndarray

    @property
    def shapes(self) -> np.ndarray:
        """SHAPES x N x 3, a view of the rows."""
        return self.rows[:, : 3 * SHAPES].reshape(-1, SHAPES, 3).swapaxes(0, 1)

    @property
    def template(self) -> np.ndarray:
        return self.rows[:, :3]

    @property
    def weights(self) -> np.ndarray:
        return self.rows[:, 3 * SHAPES :]

    def only(self, chosen_faces: np.ndarray) -> "Surface":
        used, faces = np.unique(self.faces[chosen_faces], return_inverse=True)
        return Surface(self.rows[used], faces.reshape(-1, 3))

    def where(self, field: np.ndarray) -> "Surface":
        """The part on which a function of the vertices is positive."""
        whole, positive, _ = self.split(field)
        return whole.only(positive)

    def split(self, field: np.ndarray) -> tuple["Surface", np.ndarray, np.ndarray]:
        """Add edges along field = 0. Also gives each face's side, and the face it came from."""
        ends = edges(self.faces)
        here, there = field[ends].T
        field = field.copy()
        field[ends[(here * there < 0) & (abs(here) < _SNAP * abs(here - there)), 0]] = 0
        rows, crossings, pieces = list(self.rows), {}, []
        for parent, face in enumerate(self.faces.tolist()):
            ring = []
            for a, b in zip(face, face[1:] + face[:1], strict=True):
                ring.append((a, field[a]))
                if field[a] * field[b] < 0:
                    if (a, b) not in crossings:
                        crossings[a, b] = crossings[b, a] = len(rows)
                        rows.append(
                            (field[a] * rows[b] - field[b] * rows[a]) / (field[a] - field[b])
                        )
                    ring.append((crossings[a, b], 0))
            for side in {np.sign(value) for value in field[face] if value} or {1}:
                first, *rest = (vertex for vertex, value in ring if side * value >= 0)
                pieces += [
                    (first, *rest[i : i + 2], side > 0, parent) for i in range(len(rest) - 1)
                ]
        table = np.array(pieces)
        return Surface(np.array(rows), table[:, :3]), table[:, 3] > 0, table[:, 4]

    def smoothed(self, rate: float) -> "Surface":
        return replace(
            self, rows=self.rows + rate * (averaging(self.faces) @ self.rows - self.rows)
        )


def averaging(faces: np.ndarray) -> sparse.csr_array:
    """Gives each vertex its neighbours' mean. A rim's vertices heed only the rim."""
    ends, rim = edges(faces), rim_edges(faces)
    ends = np.concatenate([ends[~np.isin(ends[:, 0], rim)], rim, rim[:, ::-1]])
    return sparse.csr_array((1 / np.bincount(ends[:, 0])[ends[:, 0]], ends.T))


def join(surfaces: list[Surface]) -> Surface:
    starts = np.cumsum([0] + [len(each.rows) for each in surfaces[:-1]])
    faces = [each.faces + start for each, start in zip(surfaces, starts, strict=True)]
    return Surface(np.concatenate([each.rows for each in surfaces]), np.concatenate(faces))


def edges(faces: np.ndarray) -> np.ndarray:
    return faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)


def rim_edges(faces: np.ndarray) -> np.ndarray:
    ends = edges(faces)
    return ends[~np.isin(ends @ (1 << 20, 1), ends @ (1, 1 << 20))]


def rims(faces: np.ndarray) -> list[list[int]]:
    """The vertices around each opening, in order."""
    following, loops = dict(rim_edges(faces).tolist()), []
    while following:
        loop = [next(iter(following))]
        while (vertex := following.pop(loop[-1])) != loop[0]:
            loop.append(vertex)
        loops.append(loop)
    return loops


def normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    a, b, c = points[faces.T]
    total = np.zeros_like(points)
    np.add.at(total, faces, np.cross(b - a, c - a)[:, None])
    return unit(total)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
