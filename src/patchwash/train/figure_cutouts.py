"""The built-in figure as cut-outs, so that a person detector knows it when 3D attacks use it."""

import random
from dataclasses import replace
from itertools import product

import torch
from PIL import Image
from torch import Tensor

from patchwash.images import to_picture
from patchwash.scene.figure import BUILDS, POSES, Figure
from patchwash.scene.panels import plain_texture
from patchwash.scene.stage import Scene
from patchwash.scene.textures import UVTexture
from patchwash.train.photos import log_uniform, to_tensor

_VIEWS = 16  # of each pose and build


@torch.no_grad()
def figure_cutouts(size: int, rng: random.Random) -> list[Image.Image]:
    """RGBA pictures in plain, coloured and blotched clothes, cropped to the figure."""
    cutouts = []
    for pose, build in product(POSES, BUILDS):
        scene = Scene(Figure(pose, build).meshes(), cache_mb=0)
        layout = scene.meshes[1].texture
        assert isinstance(layout, UVTexture)
        for turn in range(_VIEWS):
            view = scene.orbit(360 * (turn + rng.random()) / _VIEWS, rng.uniform(-5, 25), size=size)
            cloth = replace(layout, image=_cloth(rng))
            shown = scene.render(view, textures={1: cloth}, background=(0.0, 0.0, 0.0))
            alpha = shown.masks[0].sum(0, keepdim=True)
            cutout = to_picture(shown.images[0] / alpha.clamp_min(1e-3))
            cutout.putalpha(to_picture(alpha))
            cutouts.append(cutout.crop(cutout.getbbox()))
    return cutouts


def _cloth(rng: random.Random) -> Tensor:
    if rng.random() < 0.3:
        return plain_texture(128, *([rng.random() for _ in range(3)] for _ in range(2)))
    cells = round(log_uniform(rng, 1, 128))
    noise = Image.frombytes("RGB", (cells, cells), rng.randbytes(3 * cells * cells))
    return to_tensor([noise.resize((128, 128), rng.choice((0, 2)))])[0].contiguous()
