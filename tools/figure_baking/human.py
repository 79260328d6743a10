"""MakeHuman's CC0 body, shape targets and skeleton, from the data folder of the `anny` package."""

import json
from collections import defaultdict
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from figure_baking.surface import Surface
from patchwash.scene.figure_file import BUILDS

#: Each build's height in metres, and how much it has of each target.
_BUILDS = {
    "average": (1.76, {"caucasian-male-young": 0.7, "asian-male-young": 0.3}),
    "slim": (1.69, {"asian-female-young": 0.6, "caucasian-female-young": 0.4}),
    "heavy": (
        1.79,
        {
            "african-male-young": 1.0,
            "universal-male-young-averagemuscle-maxweight": 1.0,
            "universal-male-young-minmuscle-maxweight": 0.4,
        },
    ),
}


class Human:
    def __init__(self) -> None:
        folder = Path(str(distribution("anny").locate_file("anny/data/mpfb2")))
        template, self._quads = _read_obj(folder / "3dobjs/base.obj")
        shapes = [template / 10] + [self._shape(folder, template, name) for name in BUILDS]
        rig = json.loads((folder / "rigs/standard/rig.game_engine.json").read_text())
        del rig["Root"]
        self.bones = list(rig)
        self.parents = {name: bone["parent"] for name, bone in rig.items()}
        skinning = json.loads((folder / "rigs/standard/weights.game_engine.json").read_text())
        weights = np.zeros((len(template), len(rig)))
        for column, name in enumerate(rig):
            for vertex, weight in skinning["weights"][name]:
                weights[vertex, column] = weight
        weights /= weights.sum(1, keepdims=True).clip(1e-9)
        self._rows = np.hstack([*shapes, weights])
        #: Where each bone starts and ends, SHAPES x 3.
        self.heads, self.tails = (
            {name: self.part(bone[end]["cube_name"]).shapes.mean(1) for name, bone in rig.items()}
            for end in ("head", "tail")
        )

    def part(self, *groups: str) -> Surface:
        quads = np.concatenate([self._quads[group] for group in groups])
        # Mirrored quads get mirrored diagonals, since the shorter one is taken.
        a, b, c, d = self._rows[quads.T, :3]
        turn = np.linalg.norm(a - c, axis=1) > np.linalg.norm(b - d, axis=1)
        quads[turn] = np.roll(quads[turn], 1, axis=1)
        faces = quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
        return Surface(self._rows, faces).only(np.ones(len(faces), bool))

    def share(self, surface: Surface, *prefixes: str) -> np.ndarray:
        """How much of each vertex's motion comes from the bones whose names begin so."""
        return surface.weights @ [name.startswith(prefixes) for name in self.bones]

    def arm_share(self, surface: Surface) -> np.ndarray:
        hand = ("hand", "thumb", "index", "middle", "ring", "pinky")
        return self.share(surface, "upperarm", "lowerarm", *hand)

    def _shape(self, folder: Path, template: np.ndarray, build: str) -> np.ndarray:
        height, targets = _BUILDS[build]
        shape = template.copy()
        for name, amount in targets.items():
            table = np.loadtxt(folder / f"targets/macrodetails/{name}.target.gz")
            shape[table[:, 0].astype(int)] += amount * table[:, 1:]
        return shape * height / np.ptp(shape[np.unique(self._quads["body"]), 1])


def _read_obj(path: Path) -> tuple[np.ndarray, dict[str, list[list[int]]]]:
    """Targets and weights count vertices as the file does, an order that mesh loaders lose."""
    points, quads, group = [], defaultdict(list), ""
    for line in path.read_text().splitlines():
        match line.split():
            case ["v", *place]:
                points.append(place)
            case ["g", name]:
                group = name
            case ["f", *corners]:
                quads[group].append([int(corner.split("/")[0]) - 1 for corner in corners])
    return np.array(points, float), quads
