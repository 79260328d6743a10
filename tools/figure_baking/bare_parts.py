"""What the clothes leave bare, and its colours for each build."""

import numpy as np
import trimesh
from fast_simplification import simplify
from scipy.spatial import KDTree

from figure_baking.clothes import above_collar, below_sleeve, make_lining, make_shoes
from figure_baking.human import Human
from figure_baking.surface import SHAPES, Surface, join, normals, unit
from patchwash.scene.figure_file import BUILDS

# One row for each build.
_SKIN = np.array([(222, 172, 142), (226, 184, 150), (128, 86, 62)])
_HAIR = np.array([(84, 58, 38), (36, 27, 25), (22, 19, 18)])
_SHOES = np.array([(72, 48, 34), (205, 205, 208), (32, 32, 35)])
_HAIR_DEPTH = 0.014, 0.013, 0.007
#: The hairline's height, by degrees around the head from the nose.
_HAIRLINE = (0, 38, 56, 70, 80, 108, 126, 150), (0.79, 0.787, 0.762, 0.73, 0.748, 0.748, 0.7, 0.675)
_TUCKED = 0.025  # how far skin goes on under the cloth
_HEAD_FACES, _ARM_FACES, _SHOE_FACES = 6400, 2200, 600


def make_bare_parts(human: Human, garments: Surface) -> tuple[Surface, np.ndarray]:
    """The surface, and builds x N x 3 colours from 0 to 255."""
    body, eyes = human.part("body"), human.part("helper-l-eye", "helper-r-eye")
    head = _decimated(body.where(above_collar(body) + _TUCKED), _HEAD_FACES)
    for points in head.shapes[1:]:  # sunk, so that no pose lifts it through the collar
        points -= (
            normals(points, head.faces)
            * _ramp(above_collar(head), 0.005, -_TUCKED)[:, None]
            * 0.015
        )
    head = head.split(_from_brows(head) - 1.3)[0]  # colours stop only where there are edges
    head = head.split(_above_hairline(head) + 0.006)[0]
    head = _with_hair(head.split(_above_hairline(head))[0])
    arms = _decimated(body.where(below_sleeve(human, body) + _TUCKED), _ARM_FACES)
    bun, shoes, lining = (
        _bun(head),
        _decimated(make_shoes(human), _SHOE_FACES),
        make_lining(garments),
    )
    sole = _ramp(shoes.template[:, 1], -0.805, -0.815)
    colours = [
        _head_colours(head),
        _plain(bun, _HAIR),
        _eye_colours(eyes),
        _plain(arms, _SKIN),
        _paint(_plain(shoes, _SHOES), 0.6 * _SHOES, sole),
        _plain(lining, 0.3 * _SKIN),
    ]
    return join([head, bun, eyes, arms, shoes, lining]), np.hstack(colours)


def _decimated(surface: Surface, count: int) -> Surface:
    points, faces = simplify(surface.template.copy(), surface.faces, target_count=count)
    nearest = KDTree(surface.template).query(points)[1]
    result = Surface(surface.rows[nearest], faces.astype(int))
    result.rows[:, : 3 * SHAPES] += np.tile(points - result.template, SHAPES)
    return result


def _above_hairline(head: Surface) -> np.ndarray:
    x, y, z = head.template.T
    return y - np.interp(np.degrees(np.arctan2(abs(x), z - 0.05)), *_HAIRLINE)


def _with_hair(head: Surface) -> Surface:
    hair = _ramp(_above_hairline(head), 0, 0.02)
    for points, depth in zip(head.shapes[1:], _HAIR_DEPTH, strict=True):
        points += normals(points, head.faces) * depth * hair[:, None]
    return head


def _bun(head: Surface) -> Surface:
    """A ball at the back of the head: on the slim build's hair, and inside the others' skulls."""
    ball = trimesh.creation.icosphere(2, radius=0.042)
    anchor = KDTree(head.template).query((0, 0.745, -0.045))[1]
    bun = Surface(np.tile(head.rows[anchor], (len(ball.vertices), 1)), ball.faces)
    for points, build in zip(bun.shapes[1:], BUILDS, strict=True):
        points += ball.vertices + np.array([0, 0, 0.004 if build == "slim" else 0.08])
    return bun


def _from_spot(
    head: Surface, across: float, height: np.ndarray | float, width: float, depth: float
) -> np.ndarray:
    """Below 1 inside an ellipse on each side of the face."""
    x, y, z = head.template.T
    return np.hypot((abs(x) - across) / width, (y - height) / depth) + 9 * (z < 0.08)


def _from_brows(head: Surface) -> np.ndarray:
    arch = 0.748 - 8 * (abs(head.template[:, 0]) - 0.036) ** 2
    return _from_spot(head, 0.033, arch, 0.024, 0.0045)


def _head_colours(head: Surface) -> np.ndarray:
    colours = _plain(head, _SKIN)
    for colour, distance in (
        (_SKIN * (0.82, 0.58, 0.62), _from_spot(head, 0, 0.66, 0.024, 0.009)),  # lips
        (0.55 * _SKIN, _from_spot(head, 0.031, 0.7295, 0.016, 0.007)),  # lashes
        (_HAIR, _from_brows(head)),
    ):
        colours = _paint(colours, colour, _ramp(distance, 1.2, 0.7))
    strands = np.random.default_rng(0).uniform(0.8, 1.2, (len(head.rows), 1))
    return _paint(colours, _HAIR[:, None] * strands, _ramp(_above_hairline(head), -0.002, 0.001))


def _eye_colours(eyes: Surface) -> np.ndarray:
    x, y, z = eyes.template.T
    folded = np.stack([abs(x), y, z], axis=1)
    ahead = unit(folded - (folded.min(0) + folded.max(0)) / 2)[:, 2]
    return _paint(_plain(eyes, np.full((3, 3), 220)), 0.7 * _HAIR, _ramp(ahead, 0.8, 0.9))


def _plain(surface: Surface, colours: np.ndarray) -> np.ndarray:
    return np.repeat(colours[:, None], len(surface.rows), axis=1)


def _paint(under: np.ndarray, colours: np.ndarray, cover: np.ndarray) -> np.ndarray:
    return under + cover[:, None] * (colours.reshape(len(under), -1, 3) - under)


def _ramp(values: np.ndarray, zero: float, one: float) -> np.ndarray:
    return ((values - zero) / (one - zero)).clip(0, 1)
