"""COCO's JSON: boxes as x, y, width and height in pixels."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from patchwash.data.label_table import PictureFinder
from patchwash.data.objects import BoxListing
from patchwash.data.picture_size import PictureSize, read_size
from patchwash.data.pictures import describe_failure
from patchwash.errors import PatchwashError

_FLAGS = {"0": False, "false": False, "none": False, "": False, "1": True, "true": True}


@dataclass
class _Photo:
    path: Path
    size: tuple[float, float] | None  #: the width and height that the labels state
    bboxes: list[list[float]] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    crowd: list[bool] = field(default_factory=list)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PatchwashError(f"{path} is not valid JSON in UTF-8: {error}") from error


def list_coco(path: Path, content: Any, folder: Path, within: Path | None = None) -> BoxListing:
    """The pictures that the JSON at `path` lists, looked for in `folder`, or those `within` one."""
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise PatchwashError(f"{path} is not COCO labels: it has no list of {key!r}")
    names = _read_categories(path, content["categories"])
    by_id = _read_images(path, content["images"], folder)
    label_of = {key: label for label, key in enumerate(names)}
    for number, entry in enumerate(content["annotations"]):
        with _explained(f"{path}, annotations[{number}]"):
            photo = _look_up(by_id, entry, "image_id")
            photo.labels.append(_look_up(label_of, entry, "category_id"))
            photo.bboxes.append(_read_bbox(entry))
            photo.crowd.append(_is_set(entry, "iscrowd") or _is_set(entry, "ignore"))
    photos = sorted(by_id.values(), key=lambda photo: photo.path)
    _check_convention(path, photos)
    photos = [photo for photo in photos if not within or photo.path.is_relative_to(within)]
    if not photos:
        raise PatchwashError(f"{path} lists no pictures in {within or folder}")

    @cache
    def frames_used() -> set[bool | None]:
        return {_drawn_as_stored(photo, read_size(photo.path)) for photo in photos} - {None}

    def boxes(index: int) -> np.ndarray:
        photo, size = photos[index], read_size(photos[index].path)
        as_stored = _drawn_as_stored(photo, size)
        if as_stored is None and size.orientation != 1 and photo.bboxes:
            if len(frames_used()) != 1:
                raise PatchwashError(
                    f"{photo.path} has EXIF orientation {size.orientation}, and {path.name} does "
                    "not show whether its boxes were drawn before or after turning it: "
                    "save the photo as it was labelled, without that tag"
                )
            (as_stored,) = frames_used()
        return _place(path, photo, size, bool(as_stored))

    labels, crowd = [photo.labels for photo in photos], [photo.crowd for photo in photos]
    return BoxListing(path, [p.path for p in photos], list(names.values()), labels, crowd, boxes)


@contextmanager
def _explained(where: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise PatchwashError(f"{where} has no {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError, OSError) as error:
        cause = describe_failure(error)
        raise PatchwashError(cause if where in cause else f"{where}: {cause}") from error


def _key(value: Any) -> str:
    """Exporters write the same id as 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")


def _look_up(table: dict[str, Any], entry: dict[str, Any], key: str) -> Any:
    if _key(entry[key]) not in table:
        raise PatchwashError(f"{key} {entry[key]!r} is not listed in the file")
    return table[_key(entry[key])]


def _is_set(entry: dict[str, Any], key: str) -> bool:
    if (flag := _FLAGS.get(_key(entry.get(key)).lower())) is None:
        raise PatchwashError(f"{key} must be 0 or 1, not {entry[key]!r}")
    return flag


def _read_categories(path: Path, entries: list[Any]) -> dict[str, str]:
    names: dict[str, str] = {}
    for number, entry in enumerate(entries):
        with _explained(f"{path}, categories[{number}]"):
            name = str(entry["name"]).strip()
            if (earlier := names.setdefault(_key(entry["id"]), name)) != name:
                raise PatchwashError(f"id {entry['id']!r} is both {earlier!r} and {name!r}")
    return names


def _read_images(path: Path, entries: list[Any], folder: Path) -> dict[str, _Photo]:
    finder, photos, seen = PictureFinder(folder), dict[str, _Photo](), set()
    for number, entry in enumerate(entries):
        with _explained(where := f"{path}, images[{number}]"):
            name = str(entry["file_name"]).strip()
            file = folder / finder.find(name, where)
            if file in seen or _key(entry["id"]) in photos:
                raise PatchwashError(f"{name!r} or its id {entry['id']!r} is listed twice")
            seen.add(file)
            width, height = (float(entry.get(side) or 0) for side in ("width", "height"))
            stated = 0 < width < math.inf and 0 < height < math.inf
            photos[_key(entry["id"])] = _Photo(file, (width, height) if stated else None)
    return photos


def _read_bbox(entry: dict[str, Any]) -> list[float]:
    if not entry.get("bbox") and isinstance(parts := entry.get("segmentation"), list) and parts:
        points = np.hstack(parts).astype(float).reshape(-1, 2)
        bbox = [*points.min(0), *np.ptp(points, axis=0)]
    else:
        try:
            bbox = [*map(float, entry["bbox"])] if isinstance(entry["bbox"], list) else []
        except (TypeError, ValueError):
            bbox = []
    if len(bbox) != 4 or not all(abs(value) < 1e9 for value in bbox) or min(bbox[2:]) < 0:
        raise PatchwashError(f"bbox must be [x, y, width, height], not {entry.get('bbox')!r:.60}")
    return bbox


def _check_convention(path: Path, photos: list[_Photo]) -> None:
    """Refuse the two other ways in which converters write a box."""
    rows = [[*bbox, *(p.size or (math.inf, math.inf))] for p in photos for bbox in p.bboxes]
    start, extent, size = np.array(rows).reshape(-1, 3, 2).swapaxes(0, 1)
    if rows and start.max() <= 1 and 0 < extent.max() <= 1:
        raise PatchwashError(f"{path}: every bbox is within 0..1, but COCO's are in pixels")
    fit_as_corners = ((start <= extent) & (extent <= size + 1)).all()
    if rows and fit_as_corners and (start + extent > 1.1 * size).any(1).mean() > 0.1:
        raise PatchwashError(
            f"{path}: the boxes look like [x1, y1, x2, y2], but COCO's are [x, y, width, height]"
        )


def _misfit(stated: tuple[float, float], width: int, height: int) -> float:
    """How far one is from being the other resized, in pixels of the smaller."""
    return abs(stated[0] * height - stated[1] * width) / max(*stated, width, height)


def _drawn_as_stored(photo: _Photo, size: PictureSize) -> bool | None:
    """Whether the labelling tool ignored the EXIF turn, if the size that it states tells."""
    if photo.size is None or size.orientation < 5:
        return None
    stored = _misfit(photo.size, size.height, size.width)
    upright = _misfit(photo.size, size.width, size.height)
    return None if stored == upright else stored < upright


def _place(path: Path, photo: _Photo, size: PictureSize, as_stored: bool) -> np.ndarray:
    turn = size.orientation if as_stored else 1
    width, height = (size.height, size.width) if turn >= 5 else (size.width, size.height)
    stated = photo.size or (width, height)
    if photo.bboxes and _misfit(stated, width, height) > 1:
        raise PatchwashError(
            f"{path} has {photo.path.name} as {stated[0]:g} x {stated[1]:g}, but the picture is "
            f"{width} x {height}: it was cropped or turned after labelling, or the size is wrong"
        )
    corners = np.array(photo.bboxes).reshape(-1, 2, 2).cumsum(1) / stated
    if ((corners[:, 0] > 1) | (corners[:, 1] < 0)).any():
        raise PatchwashError(f"{path}: a box lies wholly outside {photo.path.name}")
    if turn >= 5:
        corners = corners[:, :, ::-1]
    corners = np.where([turn in (2, 3, 6, 7), turn in (3, 4, 7, 8)], 1 - corners, corners)
    return size.to_pixels(np.sort(corners, 1).reshape(-1, 4))
