"""How hard an audit tries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    images: int | None  #: scored at most; None for all
    steps: int  #: of the leading per-image attack
    universal_steps: int
    queries: int  #: of the search without gradients
    probes: int  #: images given to each sanity check
    thorough: bool  #: every attack gets every image and all the steps, every patch its own row
    targets: int = 9  #: classes that targeted APGD aims at
    norm_queries: int = 5000  #: of the search without gradients within a norm

    @property
    def studied(self) -> int:
        """Images for a norm's curve, and for the costlier studies."""
        return 4 * self.probes


PRESETS = {
    "quick": Preset(100, 30, 120, 80, 8, thorough=False, targets=3, norm_queries=500),
    "standard": Preset(500, 100, 800, 1000, 32, thorough=True),
    "paper": Preset(None, 300, 3000, 5000, 100, thorough=True),
}


@dataclass(frozen=True)
class DetectorPreset:
    images: int | None  #: photos scored at most; None for all
    training_images: int
    steps: int  #: of each trained patch
    warm_up: int  #: cheap steps on the backbone before those
    batch_size: int
    size: int | None  #: the short side for a detector that states none; None for its library's
    thorough: bool  #: a defence with a score meets BPDA too


DETECTOR_PRESETS = {
    "quick": DetectorPreset(30, 64, 100, 150, 4, 256, thorough=False),
    "standard": DetectorPreset(200, 256, 600, 300, 8, None, thorough=True),
    "paper": DetectorPreset(None, 1000, 3000, 600, 8, None, thorough=True),
}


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
