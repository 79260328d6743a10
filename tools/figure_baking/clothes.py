"""A T-shirt, trousers and shoes: cut from a body stocking, then blown up until they hang loose.

Heights are the template's, in metres: soles -0.82, knees -0.37, crotch -0.07, shoulders 0.57.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial import ConvexHull

from figure_baking.human import Human
from figure_baking.surface import Surface, averaging, join, normals, rims, unit

_HEM, _WAIST, _CUFF, _SLEEVE = 0.03, 0.075, -0.735, 0.165
_STEP = 0.004


def above_collar(surface: Surface) -> np.ndarray:
    x, y, z = surface.template.T
    return y - (0.572 - 0.42 * z + 4 * x**2)


def below_sleeve(human: Human, surface: Surface) -> np.ndarray:
    return np.minimum(_down_arm(human, surface) - _SLEEVE, human.arm_share(surface) - 0.5)


def make_trousers(human: Human) -> Surface:
    body, cloth = human.part("body"), human.part("helper-tights")
    cloth = cloth.where(_WAIST - cloth.template[:, 1])
    cloth = cloth.where(cloth.template[:, 1] - _CUFF)
    x, y, _ = body.template.T
    bands = (-0.3, -0.03), (-0.45, -0.2), (_CUFF - 0.005, -0.35)
    regions = [
        (y > low) & (y < high) & (side * x > 0.02) for low, high in bands for side in (1, -1)
    ]
    regions.append((y > -0.045) & (y < _WAIST + 0.03))
    ease = [_CUFF, -0.5, -0.3, -0.05, _WAIST], [0.022, 0.013, 0.014, 0.007, 0.004]
    solids = [body.shapes[:, region] for region in regions]
    return _inflated(cloth, solids, lambda cloth: np.interp(cloth.template[:, 1], *ease))


def make_shirt(human: Human, trousers: Surface) -> Surface:
    body, cloth = human.part("body"), human.part("helper-tights")
    cloth = cloth.where(cloth.template[:, 1] - _HEM)
    cloth = cloth.where(-above_collar(cloth))
    cloth = cloth.where(-below_sleeve(human, cloth))
    x, y, _ = body.template.T
    trunk = (y > _HEM) & (above_collar(body) < 0) & (human.arm_share(body) < 0.05)
    seat = trousers.shapes[:, trousers.template[:, 1] > _HEM - 0.03]
    solids = [np.hstack([body.shapes[:, trunk & (y < 0.5)], seat])]
    for side in 1, -1:
        arm = (side * x > 0) & (human.share(body, "upperarm") > 0.4)
        solids.append(body.shapes[:, arm])
        solids.append(body.shapes[:, trunk & (y > 0.42) & (side * x > -0.02)])

    def ease(cloth: Surface) -> np.ndarray:
        sleeve = human.arm_share(cloth) * _down_arm(human, cloth).clip(0) / _SLEEVE
        # A thick arm's hull meets the trunk's in the armpit, where no cloth can clear both.
        armpit = np.exp(-np.square((abs(cloth.template) - (0.17, 0.42, 0.01)) / 0.05).sum(1))
        loose = np.interp(cloth.template[:, 1], [0.3, 0.55], [0.012, 0.008])
        return loose + 0.007 * sleeve - 0.05 * armpit

    return _inflated(cloth, solids, ease)


def make_shoes(human: Human) -> Surface:
    body, cloth = human.part("body"), human.part("helper-tights")
    cloth = cloth.where(_CUFF + 0.035 - cloth.template[:, 1])
    x, y, z = body.template.T
    foot, ankle = y < -0.765, (y < _CUFF + 0.05) & (z < 0.06)
    solids = [body.shapes[:, part & (side * x > 0)] for part in (foot, ankle) for side in (1, -1)]
    return _inflated(
        cloth, solids, lambda cloth: np.interp(cloth.template[:, 1], [-0.77, _CUFF], [0.008, 0])
    )


def make_lining(garment: Surface) -> Surface:
    """A lid on each opening, so that nobody sees that there is no body inside."""
    lids = []
    for rim in rims(garment.faces):
        rows, ring = garment.rows[rim], np.arange(len(rim))
        fan = np.stack([np.roll(ring, -1), ring, np.full_like(ring, len(rim))], axis=1)
        lids.append(Surface(np.vstack([rows, rows.mean(0)]), fan))
    return join(lids)


def _down_arm(human: Human, surface: Surface) -> np.ndarray:
    x, y, z = surface.template.T
    shoulder, elbow = human.heads["upperarm_l"][0], human.tails["upperarm_l"][0]
    return (np.stack([abs(x), y, z], axis=1) - shoulder) @ unit(elbow - shoulder)


def _inflated(
    cloth: Surface, solids: list[np.ndarray], ease: Callable[[Surface], np.ndarray]
) -> Surface:
    """Pull the cloth taut over the solids' convex hulls, which have no navel or muscles."""
    hulls = [
        [ConvexHull(points).equations for points in shape] for shape in zip(*solids, strict=True)
    ]
    across = cloth.template[:, 0].round(4)
    for rate in [0.3] * 25 + [0.1] * 15:
        cloth = cloth.smoothed(rate)
        room, blur = ease(cloth), averaging(cloth.faces)
        for points, planes in zip(cloth.shapes, hulls, strict=True):
            gap = np.min([(points @ each[:, :3].T + each[:, 3]).max(1) for each in planes], axis=0)
            outward = normals(points, cloth.faces)
            for _ in range(6):  # or the two walls of a crease would pass through each other
                outward = blur @ outward
            points += unit(outward) * (room - gap).clip(0, _STEP)[:, None]
            points[:, 0] = np.sign(across) * np.maximum(
                np.sign(across) * points[:, 0], abs(across) / 4
            )
    for rate in [0.5, -0.52] * 4:  # rounds the hulls' edges without shrinking
        cloth = cloth.smoothed(rate)
    return cloth
