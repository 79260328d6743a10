"""The poses, each a direction for every limb, and the skinning that applies them."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from figure_baking.human import Human
from figure_baking.surface import Surface, unit


class Arm(NamedTuple):
    """Angles are in degrees from hanging straight down: (out to the side, forward)."""

    upper: tuple[float, float] = (13, -3)
    lower: tuple[float, float] = (9, 14)
    shrug: float = -5
    twist: float = 0  #: of the forearm, turning the thumb outward
    curl: float = 14  #: at each joint of the fingers


class Leg(NamedTuple):
    thigh: tuple[float, float] = (0.5, 0)
    calf: tuple[float, float] = (0, -5)
    toes_up: float = 0


class Pose(NamedTuple):
    left: tuple[Arm, Leg] = (Arm(), Leg())
    right: tuple[Arm, Leg] = (Arm(), Leg())
    head_turn: float = 0


_OUT = Arm((70, 0), (72, 30), shrug=6, curl=6), Leg((5, 2), (4, -4))
_POSES = {
    "standing": Pose(),
    "walking": Pose(
        (Arm((13, -20), (8, -4)), Leg((0, 20), (-1, 11), 10)),
        (Arm((11, 12), (2, 42)), Leg((0, -10), (-1, -26), -18)),
    ),
    "stepping": Pose(
        (Arm((12, 3), (9, 26)), Leg((0, 0), (-1, -6))),
        (Arm((13, -9), (8, 8)), Leg((1, 19), (0, -32), -24)),
        head_turn=-15,
    ),
    "striding": Pose(
        (Arm((11, 18), (0, 60)), Leg((0, -14), (-1, -35), -30)),
        (Arm((14, -26), (9, -6)), Leg((0, 25), (-1, 15), 12)),
        head_turn=8,
    ),
    "arms-out": Pose(_OUT, _OUT),
    "waving": Pose(
        (Arm(), Leg((4, 7), (3, -3))),
        (Arm((68, 38), (172, 12), shrug=8, twist=-10, curl=0), Leg((0, 0), (-1, -4))),
        head_turn=-10,
    ),
}


def posed(human: Human, surface: Surface, shape: int, pose_name: str) -> np.ndarray:
    skeleton, pose = _Skeleton(human, shape), _POSES[pose_name]
    skeleton.turn("head", (0, 1, 0), pose.head_turn)
    for side, sign, (arm, leg) in ("l", 1, pose.left), ("r", -1, pose.right):
        skeleton.turn(f"clavicle_{side}", (0, 0, sign), arm.shrug)
        limbs = {"upperarm": arm.upper, "lowerarm": arm.lower, "thigh": leg.thigh, "calf": leg.calf}
        for bone, (out, forward) in limbs.items():
            swing = Rotation.from_euler("xz", (-forward, sign * out), degrees=True)
            skeleton.aim(f"{bone}_{side}", swing.apply((0, -1, 0)))
        forearm = skeleton.direction(f"lowerarm_{side}")
        skeleton.aim(f"hand_{side}", forearm)
        for bone in "lowerarm", "hand":
            skeleton.turn(f"{bone}_{side}", -sign * forearm, arm.twist / 2)
        knuckles = skeleton.place(f"pinky_01_{side}") - skeleton.place(f"index_01_{side}")
        middle = skeleton.direction(f"middle_01_{side}")
        for finger in "thumb", "index", "ring", "pinky":  # the template's are spread wide
            skeleton.aim(f"{finger}_01_{side}", skeleton.direction(f"{finger}_01_{side}") + middle)
        for finger in "index", "middle", "ring", "pinky":
            for joint in "01", "02", "03":
                skeleton.turn(f"{finger}_{joint}_{side}", sign * knuckles, arm.curl)
        foot = Rotation.from_euler("xy", (-leg.toes_up, 6 * sign), degrees=True)
        skeleton.rotate(f"foot_{side}", foot * skeleton.rotations[f"foot_{side}"].inv())
    points = surface.shapes[shape]
    return sum(
        weights[:, None] * skeleton.carry(bone, points)
        for bone, weights in zip(human.bones, surface.weights.T, strict=True)
    )


class _Skeleton:
    def __init__(self, human: Human, shape: int) -> None:
        self._human, self._shape = human, shape
        self.rotations = dict.fromkeys(human.bones, Rotation.identity())

    def place(self, bone: str) -> np.ndarray:
        head, parent = self._human.heads[bone][self._shape], self._human.parents[bone]
        return self.carry(parent, head) if parent in self.rotations else head

    def carry(self, bone: str, points: np.ndarray) -> np.ndarray:
        offsets = points - self._human.heads[bone][self._shape]
        return self.place(bone) + self.rotations[bone].apply(offsets)

    def direction(self, bone: str) -> np.ndarray:
        return unit(self.carry(bone, self._human.tails[bone][self._shape]) - self.place(bone))

    def rotate(self, bone: str, rotation: Rotation) -> None:
        self.rotations[bone] = rotation * self.rotations[bone]
        for child, parent in self._human.parents.items():
            if parent == bone:
                self.rotate(child, rotation)

    def turn(self, bone: str, axis: tuple | np.ndarray, degrees: float) -> None:
        self.rotate(bone, Rotation.from_rotvec(unit(np.array(axis)) * degrees, degrees=True))

    def aim(self, bone: str, direction: np.ndarray) -> None:
        self.rotate(bone, Rotation.align_vectors(direction, self.direction(bone))[0])
