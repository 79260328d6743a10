"""Drawn pictures: honest ones that a locator must leave alone, and attack-like noise."""

import colorsys
import random
import string
from collections.abc import Container
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from patchwash.train.photos import Photos, log_uniform, random_crop, subject_of

_SIDE = 96


def honest_picture(photos: Photos, animals: Container[int], rng: random.Random) -> Image.Image:
    """A poster, screen, sign, logo, fabric, bar code or crowded shelf."""
    kind = rng.choices(("poster", "sign", "logo", "fabric", "code", "shelf"), (9, 3, 2, 3, 1, 1))[0]
    if kind == "poster":
        index = photos.pick_index(rng)
        if rng.random() < 0.35:
            poster = random_crop(photos[index], _SIDE, rng, log_uniform(rng, 0.5, 2))
        else:
            poster = subject_of(photos[index], _SIDE, rng)
        if index in animals or rng.random() < 0.1:  # a bare animal is a naturalistic patch
            bezel = _colour(rng) if rng.random() < 0.3 else (rng.randint(5, 45),) * 3
            poster = ImageOps.expand(poster, rng.randint(6, 14), bezel).resize((_SIDE, _SIDE))
        return ImageEnhance.Color(poster).enhance(rng.uniform(0.8, 1.5))
    if kind == "shelf":
        side = rng.choice((16, 24, 32))
        return _tiled([subject_of(photos.pick(rng), side, rng) for _ in range(6)], rng)
    if kind == "code":
        columns = rng.randint(21, 48)
        modules = _numpy_rng(rng).integers(0, 2, (rng.choice((1, columns, columns)), columns))
        return (
            Image.fromarray((modules * 255).astype(np.uint8))
            .resize((_SIDE, _SIDE), 0)
            .convert("RGB")
        )
    palette = [_colour(rng) for _ in range(rng.randint(2, 5))]
    if kind == "fabric":
        side = round(log_uniform(rng, 4, 32))
        if rng.random() < 0.3:
            return _tiled([random_crop(photos.pick(rng), side, rng, rng.uniform(0.2, 1))], rng)
        return _tiled([_logo(palette, rng).resize((side, side))], rng)
    picture = (
        _logo(palette, rng) if kind == "logo" else Image.new("RGB", (_SIDE, _SIDE), palette[0])
    )
    if kind == "sign" or rng.random() < 0.4:
        _write(picture, palette, rng)
    return picture


def noise_patch(rng: random.Random) -> Image.Image:
    """Coloured noise, or the overlapping squares that a search without gradients ends with."""
    side, generator = rng.randint(32, 64), _numpy_rng(rng)
    if rng.random() < 0.5:
        grain = round(side / log_uniform(rng, 1, 4))
        noise = Image.fromarray(generator.integers(0, 256, (grain, grain, 3), np.uint8))
        return noise.resize((side, side), rng.choice((0, 3)))
    pixels = np.full((side, side, 3), 128, np.uint8)
    for share in np.geomspace(0.6, rng.uniform(0.04, 0.12), rng.randint(30, 120)):
        span = max(1, round(share * side))
        top, left = generator.integers(0, side - span + 1, 2)
        pixels[top : top + span, left : left + span] = generator.integers(0, 2, 3) * 255
    return Image.fromarray(pixels)


def melted_picture(photos: Photos, rng: random.Random) -> Image.Image:
    """A subject, smeared and overdone, as an image generator draws it when pushed off its data."""
    subject = subject_of(photos.pick(rng), rng.randint(48, 80), rng)
    melted = ImageOps.autocontrast(_smeared(subject, rng.uniform(0.4, 0.9), rng), rng.uniform(1, 8))
    return ImageEnhance.Color(melted).enhance(rng.uniform(1, 1.8))


def generated_look(portrait: Image.Image, rng: random.Random) -> Image.Image:
    """A little misshapen, soft and vivid, as an image generator draws an animal."""
    portrait = _smeared(portrait, rng.uniform(0, 0.45), rng)
    if rng.random() < 0.5:
        portrait = portrait.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.2)))
    if rng.random() < 0.7:
        portrait = ImageOps.autocontrast(portrait, rng.uniform(0, 5), preserve_tone=True)
    return ImageEnhance.Color(portrait).enhance(rng.uniform(0.8, 1.6))


def _smeared(picture: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    side, knots = picture.width, rng.randint(6, 12)
    y, x = (
        (places + side / knots * np.asarray(Image.fromarray(bend).resize((side, side))))
        .round()
        .clip(0, side - 1)
        .astype(int)
        for places, bend in zip(
            np.indices((side, side)),
            _numpy_rng(rng).standard_normal((2, knots, knots), np.float32) * strength,
            strict=True,
        )
    )
    return Image.fromarray(np.asarray(picture)[y, x])


def overdone(picture: Image.Image, rng: random.Random) -> Image.Image:
    """Edges and colours pushed until they clip, as an attack that has converged leaves them."""
    sharp = picture.filter(ImageFilter.UnsharpMask(rng.uniform(1.5, 4), rng.randint(150, 350), 0))
    stretched = ImageOps.autocontrast(sharp, rng.uniform(3, 12), preserve_tone=True)
    return ImageEnhance.Color(stretched).enhance(rng.uniform(1, 1.8))


def _numpy_rng(rng: random.Random) -> np.random.Generator:
    return np.random.default_rng(rng.getrandbits(32))


def _colour(rng: random.Random) -> tuple[int, ...]:
    if rng.random() < 0.35:
        return (rng.choice((10, 30, 230, 250)),) * 3
    rgb = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.4, 1), rng.uniform(0.4, 1))
    return tuple(round(255 * value) for value in rgb)


def _logo(palette: list[tuple[int, ...]], rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (_SIDE, _SIDE), palette[0])
    draw = ImageDraw.Draw(picture)
    for _ in range(rng.randint(1, 7)):
        colour, shape = rng.choice(palette[1:]), rng.randrange(5)
        (left, right), (top, bottom) = (sorted(rng.sample(range(_SIDE), 2)) for _ in range(2))
        if shape == 0:
            draw.ellipse((left, top, right, bottom), colour, rng.choice(palette), rng.randint(0, 8))
        elif shape == 1:
            draw.rectangle((0, top, _SIDE, min(bottom, top + _SIDE // 2)), colour)
        elif shape == 2:
            draw.rectangle((left, rng.choice((0, top)), right, _SIDE), colour)
        else:
            points = [
                (rng.randrange(_SIDE), rng.randrange(_SIDE)) for _ in range(rng.randint(3, 5))
            ]
            draw.polygon(points, colour) if shape == 3 else draw.line(
                points, colour, rng.randint(2, 10)
            )
    return picture


def _write(picture: Image.Image, palette: list[tuple[int, ...]], rng: random.Random) -> None:
    top = rng.randint(0, 12)
    size = rng.choice((7, 9, 12, 16, 22, 32, 48))
    while top < _SIDE - size:
        line = _text_line(size, rng.randrange(16))
        picture.paste(rng.choice(palette[1:]), (-rng.randrange(2 * _SIDE), top), line)
        top += round(size * rng.uniform(1, 1.8))


@lru_cache
def _text_line(size: int, number: int) -> Image.Image:
    letters = (string.ascii_letters, string.ascii_uppercase + string.digits)[number % 2] + " " * 8
    text = "".join(random.Random(number).choices(letters, k=80))
    line = Image.new("L", (3 * _SIDE, round(1.3 * size)))
    bold = number % 3 == 0 and size > 12
    ImageDraw.Draw(line).text((0, 0), text, 255, ImageFont.load_default(size), stroke_width=bold)
    return line


def _tiled(tiles: list[Image.Image], rng: random.Random) -> Image.Image:
    count = -(-_SIDE // tiles[0].width)
    chosen = _numpy_rng(rng).integers(0, len(tiles), (count, count))
    grid = np.stack([np.asarray(tile) for tile in tiles])[chosen].swapaxes(1, 2)
    side = count * tiles[0].width
    return Image.fromarray(grid.reshape(side, side, 3)[:_SIDE, :_SIDE])
