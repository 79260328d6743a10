"""How hard a garment audit tries."""

from dataclasses import dataclass

DISTANCE = 3.5  #: metres, of every figure but those by distance


@dataclass(frozen=True)
class GarmentPreset:
    azimuths: int
    repeats: int  #: views at each azimuth; 6 is each unseen pose in each build
    distances: tuple[float, ...]
    distance_repeats: int  #: views at each azimuth and each of those
    training_images: int
    steps: int  #: of each trained garment
    warm_up: int
    batch_size: int
    size: int  #: of the pictures, for a detector that states none
    thorough: bool  #: a defence with a score meets BPDA too


_FAR = (2.5, 3.5, 5.0, 7.0, 10.0)
GARMENT_PRESETS = {
    "quick": GarmentPreset(12, 6, (2.5, 3.5, 5.0, 8.0), 1, 64, 100, 50, 4, 256, thorough=False),
    "standard": GarmentPreset(36, 6, _FAR, 2, 256, 600, 300, 4, 416, thorough=True),
    "paper": GarmentPreset(36, 30, _FAR, 6, 256, 3000, 600, 8, 416, thorough=True),
}
