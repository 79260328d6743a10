"""Training scenes for the locator: photos with patches and honest stickers, through a camera.

Patches and honest stickers are cut, warped, lit and pasted by the same code, and everything is
photographed together, so that neither an edge nor a resampling trace gives a patch away.
"""

import io
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from patchwash.images import LUMA
from patchwash.train.graphics import (
    generated_look,
    honest_picture,
    melted_picture,
    noise_patch,
    overdone,
)
from patchwash.train.photos import Photos, log_uniform, random_crop, random_resampler, subject_of

_SMALLEST, _LARGEST = 12, 130  # patch sides that one level of the locator's pyramid learns
_PORTRAIT_SHARE, _WHOLE_PHOTO_SHARE = 0.12, 0.15
_SHAPES = {"square": 60, "oblong": 10, "round": 12, "free": 9, "frame": 10}
_PRINT_SHAPES = {"square": 8, "oblong": 1, "round": 1}


@dataclass
class Scenes:
    photos: Photos
    #: Each pool of patches with its share.
    pools: list[tuple[Sequence[Image.Image], float]]
    #: Close-ups, for each photo of an animal.
    portraits: dict[int, list[Image.Image]] = field(default_factory=dict)
    #: Places that the locator wrongly suspects: photo -> (zoom, x, y).
    hard: dict[int, tuple[float, float, float]] = field(default_factory=dict)

    def make(self, side: int, rng: random.Random) -> tuple[Image.Image, Image.Image]:
        """A scene and its true mask."""
        scene, mask = self.background(side, rng), Image.new("L", (side, side))
        count = rng.choices((0, 1, 2, 4), (35, 42, 15, 8))[0]
        layers = [True] * count + [False] * rng.choices((0, 1, 2), (65, 28, 7))[0]
        rng.shuffle(layers)
        for hostile in layers:
            portrait = hostile and self.portraits and rng.random() < _PORTRAIT_SHARE
            shapes = _PRINT_SHAPES if portrait else _SHAPES
            (shape,) = rng.choices(list(shapes), list(shapes.values()))
            if portrait:
                picture = generated_look(rng.choice(rng.choice([*self.portraits.values()])), rng)
                size = log_uniform(rng, 34, _LARGEST)
            elif hostile:
                picture, size = self.patch(rng)
                picture = picture.transpose(rng.choice(list(Image.Transpose)))
            else:
                picture = honest_picture(self.photos, self.portraits, rng)
                size = log_uniform(rng, 20, _LARGEST)
            if shape == "frame":  # wide enough to go around something, at the same grain
                wide = rng.uniform(44, 170)
                picture, size = _tiled_to(picture, round(picture.width * wide / size)), wide
            # An animal that fades into its background is just an animal.
            fades = not portrait and rng.random() < 0.15
            outline = _outline(shape, round(min(size, 0.9 * side)), fades, rng)
            _stick(scene, mask, picture, outline, 255 * hostile, rng)
        return _photograph(scene, rng), mask

    def background(self, side: int, rng: random.Random) -> Image.Image:
        if rng.random() < 0.03:
            drawn = honest_picture(self.photos, (), rng)
            return random_crop(drawn, side, rng, max(side / drawn.width, rng.uniform(1, 2)))
        if rng.random() < _WHOLE_PHOTO_SHARE:  # the picture's own border is no sticker's edge
            animal = self.portraits and rng.random() < 0.7
            photo = self.photos[rng.choice([*self.portraits])] if animal else self.photos.pick(rng)
            crop = random_crop(photo, side, rng, side / min(photo.size) * rng.choice((1, 1, 1.4)))
        elif self.hard and rng.random() < 0.35:
            index = rng.choice(list(self.hard))
            zoom, *near = self.hard[index]
            zoom *= log_uniform(rng, 0.7, 1.4)
            crop = random_crop(self.photos[index], side, rng, zoom, (near[0], near[1]))
        else:
            photo = self.photos.pick(rng)
            crop = random_crop(photo, side, rng, random_zoom(photo, rng))
        if rng.random() < 0.25:
            crop = crop.transpose(rng.choice(list(Image.Transpose)))
        if rng.random() < 0.25:  # many cameras sharpen far more than these photos were
            crop = crop.filter(
                ImageFilter.UnsharpMask(rng.uniform(0.6, 2), rng.randint(40, 160), 0)
            )
        if rng.random() < 0.6:
            crop = _recolour(crop, rng, rng.uniform(0.7, 1.4), rng.uniform(0.6, 1.7), 0.3)
        return crop

    def patch(self, rng: random.Random) -> tuple[Image.Image, float]:
        """A hostile picture, and the side to paste it at."""
        pools = [(pool, share) for pool, share in self.pools if pool]
        (pool,) = rng.choices(*zip(*pools, strict=True))
        patch, variant = rng.choice(pool), rng.random()
        if variant < 0.04:
            patch = noise_patch(rng)
        elif variant < 0.08:
            patch = melted_picture(self.photos, rng)
        elif variant < 0.2:
            subject = subject_of(self.photos.pick(rng), patch.width, rng)
            patch = overdone(Image.blend(patch, subject, rng.choice((0, 0.5, 0.7, 0.8))), rng)
        elif variant < 0.32:  # mixtures keep the network from learning the pool by heart
            other = (
                rng.choice(pool).resize(patch.size)
                if variant < 0.26
                else subject_of(self.photos.pick(rng), patch.width, rng)
            )
            patch = _recolour(Image.blend(patch, other, rng.uniform(0.3, 0.6)), rng, 1.3, 1, 0)
        scale = rng.choices((1, rng.uniform(0.65, 1.1), log_uniform(rng, 0.3, 2.3)), (2, 3, 5))[0]
        if rng.random() < 0.2:  # a larger or smaller piece of the same grain
            patch = _tiled_to(patch, round(log_uniform(rng, _SMALLEST, 110)))
        if rng.random() < 0.6:
            faint = variant > 0.32 and 0.65 < scale < 1.5 and rng.random() < 0.3  # its grain stays
            contrast = rng.uniform(0.25, 0.55) if faint else log_uniform(rng, 0.5, 1.3)
            patch = _recolour(patch, rng, contrast, rng.uniform(0.6, 1.3), 0.5)
        return patch, min(max(patch.width * scale, _SMALLEST), _LARGEST)


def random_zoom(photo: Image.Image, rng: random.Random) -> float:
    """Mostly near the photo's own sharpness; also as the pyramid or a large sensor shows it."""
    if rng.random() < 0.12:
        return log_uniform(rng, 1, 3)
    return min(1, log_uniform(rng, 112, 700) / min(photo.size))


def _tiled_to(picture: Image.Image, side: int) -> Image.Image:
    grow = ((0, max(0, side - picture.height)), (0, max(0, side - picture.width)), (0, 0))
    return Image.fromarray(np.pad(np.asarray(picture), grow, "wrap")[:side, :side])


def _recolour(
    picture: Image.Image, rng: random.Random, contrast: float, saturation: float, swap: float
) -> Image.Image:
    mix = contrast * (saturation * np.eye(3) + (1 - saturation) * np.array(LUMA))
    if rng.random() < swap:
        mix = mix[rng.sample(range(3), 3)]
    level = 128 * (1 - contrast) + rng.uniform(-25, 25)
    offsets = [[level + rng.uniform(-8, 8)] for _ in range(3)]
    return picture.convert("RGB", tuple(np.hstack([mix, offsets]).flatten()))


def _stick(
    scene: Image.Image,
    mask: Image.Image,
    picture: Image.Image,
    outline: Image.Image,
    label: int,
    rng: random.Random,
) -> None:
    nearest = rng.random() < 0.3
    resampler = Image.Resampling.NEAREST if nearest else random_resampler(rng)
    picture = picture.resize(outline.size, resampler)
    if rng.random() < 0.25:  # uneven light
        shade = Image.frombytes("L", (3, 3), bytes(rng.randint(140, 255) for _ in range(9)))
        picture = ImageChops.multiply(picture, shade.resize(picture.size).convert("RGB"))
    picture.putalpha(outline)
    if rng.random() < 0.8:
        picture = _warp(picture, nearest, rng)
    corner = tuple(round(rng.uniform(0.05, 0.95) * scene.width - each / 2) for each in picture.size)
    alpha = picture.getchannel("A")
    scene.paste(picture, (corner[0], corner[1]), alpha)
    mask.paste(label, (corner[0], corner[1]), alpha)


def _outline(shape: str, side: int, fades: bool, rng: random.Random) -> Image.Image:
    outline = Image.new("L", (side, side))
    draw, last = ImageDraw.Draw(outline), side - 1
    if shape == "round":
        draw.ellipse((0, 0, last, last), 255)
    elif shape == "free":
        corners = rng.randint(5, 12)
        angles = [2 * math.pi * step / corners for step in range(corners)]
        radii = [side / 2 * rng.uniform(0.5, 1.15) for _ in angles]
        points = zip(angles, radii, strict=True)
        draw.polygon(
            [(side / 2 + r * math.cos(a), side / 2 + r * math.sin(a)) for a, r in points], 255
        )
    elif shape == "frame":
        edge = rng.choice((draw.rectangle, draw.ellipse))
        edge((0, 0, last, last), None, 255, round(log_uniform(rng, 4, side / 5)))
    else:
        short = last * (rng.uniform(0.3, 1) if shape == "oblong" else 1)
        draw.rectangle((0, 0, *rng.sample((last, short), 2)), 255)
    if fades and shape != "frame" and side > 24:  # no edge at all
        inset = rng.randint(2, side // 8)
        faded = Image.new("L", (side, side))
        faded.paste(outline.resize((side - 2 * inset,) * 2), (inset, inset))
        outline = faded.filter(ImageFilter.BoxBlur(inset))
    return outline


def _warp(picture: Image.Image, nearest: bool, rng: random.Random) -> Image.Image:
    """Turn it, and often tilt or bend it by moving its corners."""
    side, angle = picture.width, rng.uniform(-1, 1) * rng.choice((0.2, 0.8, 0.8))
    wobble = side * rng.choice((0, 0, 0.08, 0.15))
    cos, sin = math.cos(angle), math.sin(angle)
    canvas = math.ceil(side * (abs(cos) + abs(sin)) + 2 * wobble)
    quad = []
    for x, y in ((-1, -1), (-1, 1), (1, 1), (1, -1)):
        for along in (x * cos - y * sin, x * sin + y * cos):
            quad.append((side + canvas * along) / 2 + rng.uniform(-wobble, wobble))
    resampler = Image.Resampling.NEAREST if nearest else Image.Resampling.BILINEAR
    return picture.transform((canvas, canvas), Image.Transform.QUAD, quad, resampler)


def _photograph(scene: Image.Image, rng: random.Random) -> Image.Image:
    lens = rng.random()
    if lens < 0.35:
        scene = scene.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.1)))
    elif lens < 0.42:
        scene = scene.filter(ImageFilter.UnsharpMask(1, rng.randint(40, 150), 0))
    if rng.random() < 0.2:
        shape = (scene.height, scene.width, rng.choice((1, 3)))
        noise = np.random.default_rng(rng.getrandbits(32)).standard_normal(shape, np.float32)
        noisy = np.asarray(scene) + noise * log_uniform(rng, 1.5, 12)
        scene = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
    if rng.random() < 0.04:
        scene = scene.convert("L").convert("RGB")
    elif rng.random() < 0.02:  # the dither of a GIF
        scene = scene.convert("P").convert("RGB")
    if rng.random() < (0.75 if lens < 0.35 else 0.35):
        file = io.BytesIO()
        scene.save(file, "JPEG", quality=rng.randint(45, 95))
        scene = Image.open(file)
    return scene
