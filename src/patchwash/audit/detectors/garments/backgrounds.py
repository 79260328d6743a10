"""The audited photos, parted into those that judge and those that garments train on."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.garment_recall import empty_backdrops
from patchwash.audit.detectors.photos import DetectorData, check_two, load_photos
from patchwash.data.boxed import BoxedImages
from patchwash.data.digest import digest
from patchwash.data.pictures import find_pictures
from patchwash.scene.backdrops import MOST, Backdrops


@dataclass(frozen=True)
class Backgrounds:
    names: list[str]
    backdrops: Backdrops
    key: str  #: a fingerprint of the photos


def load_backgrounds(
    data: DetectorData, victim: DetectorVictim, side: int, most_scored: int, most_trained: int
) -> tuple[Backgrounds, Backgrounds]:
    """The first photos judge and later ones train: a shuffle would mix the frames of a video."""
    if isinstance(data, str | os.PathLike):
        data = BoxedImages(find_pictures(Path(data).expanduser()), None)
    if isinstance(data, BoxedImages):
        data = BoxedImages(data.paths, None)  # labels play no part
    photos = replace(load_photos(data, victim.detectors[0], victim.labels[0]), largest=side)
    check_two(total := len(photos.names))

    def part(numbers: range) -> Backgrounds:
        images = [photos.image(number) for number in numbers[:MOST]]
        names = [photos.names[number] for number in numbers[:MOST]]
        return Backgrounds(names, empty_backdrops(victim, images, (side, side)), digest(*images))

    scored = min(most_scored, total // 2)
    return part(range(scored)), part(range(scored, total)[:most_trained])
