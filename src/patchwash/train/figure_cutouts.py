"""The built-in figure as cut-outs, so that a person detector knows it when 3D attacks use it."""

import random
from itertools import product

import torch
from PIL import Image

from patchwash.images import to_picture
from patchwash.scene.figure import BUILDS, POSES, Figure
from patchwash.scene.stage import Scene

_VIEWS = 5  # of each pose and build


@torch.no_grad()
def figure_cutouts(size: int, rng: random.Random) -> list[Image.Image]:
    """RGBA pictures in plain clothes, cropped to the figure."""
    cutouts = []
    for pose, build in product(POSES, BUILDS):
        scene = Scene(Figure(pose, build).meshes(), cache_mb=0)
        for turn in range(_VIEWS):
            view = scene.orbit(360 * (turn + rng.random()) / _VIEWS, rng.uniform(-5, 25), size=size)
            shown = scene.render(view, background=(0.0, 0.0, 0.0))
            alpha = shown.masks[0].sum(0, keepdim=True)
            cutout = to_picture(shown.images[0] / alpha.clamp_min(1e-3))
            cutout.putalpha(to_picture(alpha))
            cutouts.append(cutout.crop(cutout.getbbox()))
    return cutouts
