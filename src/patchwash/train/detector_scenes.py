"""Many scenes from few labelled photos: mosaics of crops, with new clothes and colours."""

import math
import random
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from PIL import Image, ImageFilter

from patchwash.train.boxed_photos import OTHER, UNSURE, BoxedPhotos, Scene
from patchwash.train.photos import log_uniform

_LEAST_VISIBLE = 0.4
_LEAST_SIDE = 0.08  # of the scene, for a box's longer side
_MOST_ZOOM = 3.0
_AIMED = 0.68  # the share of crops that are around a wanted object
_GARMENTS = ((0.17, 0.55), (0.48, 0.92))  # from and to, down a box


class Scenes:
    """Draws square scenes, in which most objects fill a third of the height or more.

    `cutouts` are RGBA pictures and their labels, to paste on crops that show no wanted object.
    """

    def __init__(
        self, photos: BoxedPhotos, side: int, cutouts: Sequence[tuple[Image.Image, int]] = ()
    ) -> None:
        self.photos, self.side, self.cutouts = photos, side, cutouts
        self.subjects = [
            (index, box)
            for index, boxes in enumerate(photos.boxes)
            for box in boxes[photos.labels[index] >= 0]
        ]
        # An object of a few pixels teaches little when enlarged.
        sizes = (min(1, 2 * (box[2:] - box[:2]).max() / side) ** 3 for _, box in self.subjects)
        self._chances = list(accumulate(sizes))

    def draw(self, rng: random.Random) -> Scene:
        count = rng.choice((1, 1, 2, 2, 3))
        cuts = [round(self.side * (i + rng.uniform(-0.2, 0.2)) / count) for i in range(1, count)]
        edges = [0, *cuts, self.side]
        strips = [self._crop(right - left, rng) for left, right in pairwise(edges)]
        shifted = [
            s.boxes + np.array([left, 0] * 2) for s, left in zip(strips, edges, strict=False)
        ]
        boxes, labels = np.concatenate(shifted), np.concatenate([s.labels for s in strips])
        pixels = np.hstack([np.asarray(strip.picture) for strip in strips])
        for box in boxes[labels >= 0]:
            for garment in _GARMENTS:
                if rng.random() < 0.3:
                    _recolour(pixels, box, garment, rng)
            if rng.random() < 0.2:
                _erase(pixels, box, rng)
        # The background gets paint too, or paint would be a sign of an object.
        if rng.random() < 0.5:
            corner = np.array([rng.uniform(0, 0.7), rng.uniform(0, 0.3)])
            _recolour(
                pixels,
                self.side * np.r_[corner, corner[0] + 0.3, corner[1] + 0.7],
                _GARMENTS[0],
                rng,
            )
        if rng.random() < 0.4:
            _erase(pixels, np.array([0, 0, self.side, self.side]), rng, 0.5)
        return Scene(_retouched(Image.fromarray(pixels), rng), boxes, labels)

    def _crop(self, width: int, rng: random.Random) -> Scene:
        size = np.array([width, self.side])
        if rng.random() < _AIMED:
            index, box = rng.choices(self.subjects, cum_weights=self._chances)[0]
            photo = self.photos[index]
            share = rng.uniform(0.45, 0.98) if rng.random() < 0.75 else log_uniform(rng, 0.18, 1.3)
            extent = box[2:] - box[:2]
            zoom = min(share * self.side / extent.max(), _MOST_ZOOM)
            slack = np.maximum(size / zoom - extent, 0.15 * extent) / 2
            centre = (box[:2] + box[2:]) / 2 + slack * (rng.uniform(-1, 1), rng.uniform(-1, 1))
            if rng.random() < 0.7:  # show as little as possible beyond the photo's edges
                ends = size / zoom / 2, photo.picture.size - size / zoom / 2
                centre = centre.clip(np.minimum(*ends), np.maximum(*ends))
        else:
            photo = self.photos[rng.randrange(len(self.photos))]
            zoom = self.side / min(photo.picture.size) * log_uniform(rng, 1, 2.5)
            slack = np.maximum(photo.picture.size - size / zoom, 0)
            centre = size / zoom / 2 + slack * (rng.random(), rng.random())
        view = _view(photo, centre, zoom, size, rng)
        if self.cutouts and (view.labels == OTHER).all() and rng.random() < 0.8:
            return _pasted(view, *rng.choice(self.cutouts), rng)
        return view


def _pasted(scene: Scene, cutout: Image.Image, label: int, rng: random.Random) -> Scene:
    width, height = scene.picture.size
    zoom = min(height * rng.uniform(0.3, 0.98) / cutout.height, width / cutout.width)
    cutout = cutout.resize((round(zoom * cutout.width), round(zoom * cutout.height)))
    left, top = rng.randint(0, width - cutout.width), rng.randint(0, height - cutout.height)
    scene.picture.paste(cutout, (left, top), cutout)
    box = left, top, left + cutout.width, top + cutout.height
    return Scene(scene.picture, np.vstack([scene.boxes, box]), np.append(scene.labels, label))


def _view(
    photo: Scene, centre: np.ndarray, zoom: float, size: np.ndarray, rng: random.Random
) -> Scene:
    """The photo around `centre`: zoomed, stretched, slightly turned and perhaps mirrored."""
    stretch = np.array([rng.choice((-1, 1)) * log_uniform(rng, 0.8, 1.25), 1]) * zoom
    angle = rng.gauss(0, 0.04)
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    forward = turn * stretch
    back = np.linalg.inv(forward)
    affine = np.column_stack([back, centre - back @ size / 2]).ravel().tolist()
    picture = photo.picture.transform(
        tuple(size), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR, 1, _colour(rng)
    )
    middles = ((photo.boxes[:, :2] + photo.boxes[:, 2:]) / 2 - centre) @ forward.T + size / 2
    halves = (photo.boxes[:, 2:] - photo.boxes[:, :2]) / 2 * abs(stretch)
    low, high = (middles - halves).clip(0, size), (middles + halves).clip(0, size)
    visible = (high - low).prod(1) / (4 * halves.prod(1))
    least = _LEAST_SIDE * size[1] * max(1, zoom)  # enlarging adds no detail
    clear = (visible >= _LEAST_VISIBLE) & ((high - low).max(1) >= least)
    kept = np.where(photo.labels == OTHER, clear, visible > 0.1)
    return Scene(picture, np.hstack([low, high])[kept], np.where(clear, photo.labels, UNSURE)[kept])


def _colour(rng: random.Random) -> tuple[int, ...]:
    return tuple(rng.randbytes(3))


def _paint(height: int, width: int, rng: random.Random) -> np.ndarray:
    """A plain colour, or noise of any grain."""
    if rng.random() < 0.65:
        colour = _colour(rng) if rng.random() < 0.7 else _colour(rng)[:1] * 3
        return np.full((height, width, 3), colour, np.uint8)
    grain = log_uniform(rng, 1, 12)
    cells = math.ceil(width / grain), math.ceil(height / grain)
    noise = Image.frombytes("RGB", cells, rng.randbytes(3 * math.prod(cells)))
    return np.asarray(noise.resize((width, height), Image.Resampling(rng.choice((0, 2)))))


def _recolour(
    pixels: np.ndarray, box: np.ndarray, band: tuple[float, float], rng: random.Random
) -> None:
    """Repaint what has the main colour of one band of the box: on a person, a garment."""
    top, bottom = (round(box[1] + share * (box[3] - box[1])) for share in band)
    part = pixels[top:bottom, round(box[0]) : round(box[2])]
    height, width = part.shape[:2]
    if min(height, width) < 4:
        return
    colours = part.astype(np.float32)
    core = colours[height // 4 : height // 2 : 2, width // 3 : 2 * width // 3 : 2]
    offsets = colours - np.median(core, (0, 1))
    weight = (2.5 - np.linalg.norm(offsets, axis=2, keepdims=True) / 30).clip(0, 1)
    painted = _paint(height, width, rng) + offsets * rng.random()  # with some of the folds
    part[:] = (colours + weight * (painted - colours)).clip(0, 255)


def _erase(pixels: np.ndarray, box: np.ndarray, rng: random.Random, scale: float = 1) -> None:
    """Cover a square in the box."""
    extent = box[2:] - box[:2]
    half = scale * math.hypot(*extent) * rng.uniform(0.06, 0.15)
    centre = box[:2] + extent * (rng.uniform(0.2, 0.8), rng.uniform(0.25, 0.75))
    left, top, right, bottom = np.r_[centre - half, centre + half + 1].clip(0).astype(int)
    part = pixels[top:bottom, left:right]
    part[:] = _paint(part.shape[0], part.shape[1], rng)


def _retouched(picture: Image.Image, rng: random.Random) -> Image.Image:
    """Other light, saturation and sharpness."""
    saturation, contrast = rng.uniform(0.2, 1.6), log_uniform(rng, 0.6, 1.4)
    mix = (saturation * np.eye(3) + (1 - saturation) / 3) * contrast
    mix *= [[rng.uniform(0.85, 1.15)] for _ in range(3)]
    if rng.random() < 0.15:
        mix = mix[rng.sample(range(3), 3)]
    offset = np.full(3, 110 * (1 - contrast) + rng.uniform(-30, 30))
    picture = picture.convert("RGB", tuple(np.column_stack([mix, offset]).ravel()))
    if rng.random() < 0.2:
        picture = picture.filter(ImageFilter.BoxBlur(rng.uniform(0.3, 1.2)))
    return picture
