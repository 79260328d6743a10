"""Cutting the garments along their seams, pressing the panels flat and laying them out."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import factorized

from figure_baking.human import Human
from figure_baking.surface import Surface, unit

_GAP = 0.03  # metres between panels
_FITTED = 1  # the shape that the panels fit: the first build's


@dataclass(frozen=True)
class FlatPanel:
    name: str
    faces: np.ndarray  #: into the garment's vertices
    points: np.ndarray  #: M x 2, in metres
    flat_faces: np.ndarray  #: into `points`


def cut_shirt(human: Human, shirt: Surface) -> tuple[Surface, list[FlatPanel]]:
    shirt, sleeve, _ = shirt.split(human.arm_share(shirt) - 0.5)
    shirt, front, parents = shirt.split(shirt.template[:, 2] - 0.02)
    sleeve = sleeve[parents]
    panels = [
        _seen_from(shirt, "shirt-front", ~sleeve & front, 1),
        _seen_from(shirt, "shirt-back", ~sleeve & ~front, -1),
    ]
    for name, side in ("left", 1), ("right", -1):
        chosen = sleeve & (side * shirt.template[shirt.faces, 0].mean(1) > 0)
        faces, bone = shirt.faces[chosen], f"upperarm_{name[0]}"
        up = unit(human.heads[bone][0] - human.tails[bone][0])
        offsets = shirt.template[faces] - human.heads[bone][0]
        outward = offsets @ np.cross(up, (0, 0, side))
        around = np.arctan2(abs(offsets[..., 2]), outward) * np.where(front[chosen], -1, 1)[:, None]
        # The seam under the arm is opened, and the one on top of it stays closed.
        corners = 2 * faces + (
            (outward < 0) & front[chosen, None] & np.isin(faces, shirt.faces[~front])
        )
        guess = np.stack([0.06 * side * around, offsets @ up], axis=-1)
        panels.append(_pressed(shirt, f"sleeve-{name}", faces, corners, guess))
    return shirt, panels


def cut_trousers(trousers: Surface) -> tuple[Surface, list[FlatPanel]]:
    trousers, left, _ = trousers.split(trousers.template[:, 0].round(4))
    _, y, z = trousers.template.T
    trousers, front, parents = trousers.split(z - np.interp(y, [-0.75, -0.2], [0, 0.025]))
    left = left[parents]
    return trousers, [
        _seen_from(trousers, f"leg-{leg}-{face}", on_leg & on_face, facing)
        for face, on_face, facing in (("front", front, 1), ("back", ~front, -1))
        for leg, on_leg in (("left", left), ("right", ~left))
    ]


def lay_out(panels: list[FlatPanel]) -> tuple[list[FlatPanel], float]:
    """The legs in a row, under the shirt's front, its back and a stack of the two sleeves."""
    placed, cursor = {}, np.full(2, _GAP / 2)
    named = {panel.name: panel for panel in panels}
    legs = [[name] for name in named if name.startswith("leg")]
    for row in legs, [["shirt-front"], ["shirt-back"], ["sleeve-left", "sleeve-right"]]:
        for stack in row:
            corner = cursor.copy()
            for name in stack:
                placed[name] = named[name].points - named[name].points.min(0) + corner
                corner[1] = placed[name][:, 1].max() + _GAP
            cursor[0] = max(placed[name][:, 0].max() for name in stack) + _GAP
        reach = np.concatenate(list(placed.values())).max(0)
        cursor = np.array([_GAP / 2, reach[1] + _GAP])
    side = round(float(reach.max()) + _GAP / 2, 3)
    return [replace(panel, points=placed[panel.name]) for panel in panels], side


def _seen_from(garment: Surface, name: str, chosen: np.ndarray, facing: int) -> FlatPanel:
    faces = garment.faces[chosen]
    x, y, _ = np.moveaxis(garment.template[faces], -1, 0)
    if name.startswith("leg"):  # the template stands with its legs apart
        x = x + 0.14 * y * np.sign(x.mean())
    return _pressed(garment, name, faces, faces, np.stack([facing * x, y], axis=-1))


def _pressed(
    garment: Surface, name: str, faces: np.ndarray, corners: np.ndarray, guess: np.ndarray
) -> FlatPanel:
    """As-rigid-as-possible flattening (Liu et al., 2008), with the plane as complex numbers."""
    _, first, flat_faces = np.unique(corners, return_index=True, return_inverse=True)
    a, b, c = garment.shapes[_FITTED][faces.T]
    base, area = np.linalg.norm(b - a, axis=1), np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
    apex = (((c - a) * (b - a)).sum(1) + 2j * area) / base
    opposite = np.stack([apex - base, -apex, base], axis=1)
    entries = (1j * opposite / (2 * area[:, None])).ravel()
    # For a map f of the vertices, `turning @ f` is df/dz on each face, its rotation and scale.
    slopes = sparse.csr_array((entries, (np.repeat(np.arange(len(faces)), 3), flat_faces.ravel())))
    turning = slopes.conj() / 2
    stiffness = (slopes.conj().T @ (area[:, None] * slopes)).real + 1e-9 * sparse.eye(len(first))
    solve = factorized(stiffness.astype(complex).tocsc())
    upright = guess.reshape(-1, 2)[first] @ (1, 1j)
    flat = upright
    for _ in range(100):
        flat = solve(slopes.T @ (area * np.exp(1j * np.angle(turning @ flat))))
    flat -= flat.mean()
    flat *= np.exp(1j * np.angle(np.vdot(flat, upright - upright.mean())))
    u, v, w = flat[flat_faces.T]
    flat *= np.sqrt(2 * area.sum() / ((v - u).conj() * (w - u)).imag.sum())
    return FlatPanel(name, faces, np.stack([flat.real, flat.imag], axis=1), flat_faces)
