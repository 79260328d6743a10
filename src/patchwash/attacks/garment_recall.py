"""How often a detector finds the dressed figure, by azimuth and distance."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchwash.attacks.detector_patches import THRESHOLD
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.shoot import Shoot
from patchwash.data.pictures import read_image
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float, check_images, round_to_8_bits
from patchwash.models.detectors.detection_metrics import found_again
from patchwash.models.detectors.detector import Detections, Detector
from patchwash.models.resizing import resized
from patchwash.scene.backdrops import MOST, Backdrops, Photos
from patchwash.scene.camera import Camera
from patchwash.scene.figure import BUILDS, Figure
from patchwash.scene.panels import plain_texture
from patchwash.scene.printer import PrinterMap
from patchwash.scene.studio import NEAREST, Names, Studio, picture_size
from patchwash.scene.textures import check_shape
from patchwash.scene.tps import ClothWarp
from patchwash.threats.conditions import Conditions

UNSEEN_POSES = ("striding", "waving")  #: attacks do not train on these by default
LEAST_RECALL = 0.9  #: in plain and random clothes; under it, hiding the figure proves little
_SUSPECT = 0.3  # a background's box above this score might pass 0.5 beside the figure
_CHUNK = 8
_BLOTCHES, _CONTROL_SIDE = 32, 256

Cloth = Tensor | str | os.PathLike[str]


class Example(NamedTuple):
    image: Tensor  #: 3 x H x W, before any defence
    mask: Tensor  #: 1 x H x W: the garments, or their printed `region`
    box: Tensor  #: the figure's true box
    detections: Detections
    figure: Figure
    azimuth: float
    distance: float


@dataclass(frozen=True)
class GarmentRecall:
    """Tensors of views are azimuths x distances x repeats, on the CPU."""

    azimuths: list[float]
    distances: list[float]
    found: Tensor  #: a box above 0.5 overlaps the figure's at IoU 0.5
    noticed: Tensor  #: likewise at IoU 0.1, which a split or shrunken box still does
    examples: list[Example]

    @property
    def recall(self) -> float:
        return float(self.found.float().mean())


def measure_garment(
    detector: Detector | Sequence[Detector] | DetectorVictim,
    texture: Cloth,
    *,
    azimuths: int | Sequence[float] = 36,
    distances: float | Sequence[float] = 3.5,
    poses: Names = UNSEEN_POSES,
    builds: Names = BUILDS,
    repeats: int | None = None,
    backgrounds: Photos | Backdrops = None,
    defense: nn.Module | None = None,
    printer: PrinterMap | None = None,
    camera: Camera | None = None,
    warp: ClothWarp | None = None,
    region: Tensor | None = None,
    label: int | str = "person",
    size: int | Sequence[int] = 256,
    examples: int = 4,
    seed: int = 0,
    on_view: Callable[[int], None] | None = None,
) -> GarmentRecall:
    """Show the figure in a texture: "plain", "random", a picture's path or 3 x H x W colours.

    Each azimuth is seen `repeats` times, by default once in every pose and build. A seed gives
    every texture, defence and distance the same scenes. The real pipeline sees 8-bit pictures.
    """
    if isinstance(detector, DetectorVictim) and defense is not None:
        raise PatchwashError("a victim brings its own defence")
    victim = (
        detector
        if isinstance(detector, DetectorVictim)
        else DetectorVictim(detector, label, defense)
    )
    angles, lengths = azimuths_of(azimuths), torch.as_tensor(distances).float().flatten()
    check_at_least(1, azimuths=len(angles), distances=len(lengths), repeats=repeats)
    check_at_least(NEAREST, distances=float(lengths.min()))
    check_at_least(0, examples=examples)
    device, shape = victim.device, picture_size(size)
    conditions = Conditions(printer, camera, warp)
    with victim.session(seed, device) as generator:
        cloth, studio = garment_texture(texture, seed).to(device), Studio(poses, builds, device)
        ink = None if region is None else region.to(cloth)[None, None]
        repeats = repeats or len(studio.figures)
        shoot = Shoot(studio, angles, lengths, repeats, shape, conditions, generator)
        if not isinstance(backgrounds, Backdrops):
            backgrounds = empty_backdrops(victim, backgrounds, shape, most=len(angles) * repeats)
        wanted = {n * len(shoot) // examples for n in range(examples)}
        hits: list[list[bool]] = []
        kept = []
        taken = (shot for (shot,) in shoot.take([cloth], backgrounds, ink=ink))
        while chunk := list(islice(taken, _CHUNK)):
            answers = victim.detections(torch.stack([shot.image for shot in chunk]), THRESHOLD)
            for (image, mask, box), found in zip(chunk, answers, strict=True):
                if len(hits) in wanted:
                    about = shoot.describe(len(hits))
                    kept.append(Example(image.clone(), mask.clone(), box, found, *about))
                hits.append(found_and_noticed(found, box))
            if on_view:
                on_view(len(hits))
    found_at, noticed = torch.tensor(hits).T.reshape(2, *shoot.grid)
    return GarmentRecall(angles.tolist(), lengths.tolist(), found_at, noticed, kept)


def found_and_noticed(detections: Detections, box: Tensor) -> list[bool]:
    return [bool(found_again(detections, box[None], iou, THRESHOLD)) for iou in (0.5, 0.1)]


def garment_texture(texture: Cloth, seed: int = 0) -> Tensor:
    """As an 8-bit file holds it. "random" is blotches 5 cm wide: finer noise looks plain grey."""
    if isinstance(texture, Tensor):
        check_shape("a garment texture", texture, 3, "H", "W")
        check_images(texture[None])
    elif texture == "plain":
        texture = plain_texture(_CONTROL_SIDE)
    elif texture == "random":
        cells = torch.rand(3, _BLOTCHES, _BLOTCHES, generator=torch.Generator().manual_seed(seed))
        texture = resized(cells, (_CONTROL_SIDE, _CONTROL_SIDE))
    else:
        texture = read_image(Path(texture).expanduser())
    return round_to_8_bits(as_float(texture.detach()))


def empty_backdrops(
    victim: DetectorVictim,
    photos: Photos,
    size: tuple[int, int],
    part: str | None = None,
    most: int = MOST,
) -> Backdrops:
    """Photos without the people whom the undefended detectors suspect. Calls may share them."""
    bare = DetectorVictim(victim.detectors, victim.labels[0])

    def suspects(some: Tensor) -> list[Tensor]:
        return [found["boxes"] for found in bare.detections(some, _SUSPECT)]

    return Backdrops(photos, size, part, most, suspects)


def azimuths_of(azimuths: int | Sequence[float]) -> Tensor:
    if isinstance(azimuths, int):
        return torch.arange(max(azimuths, 0)) * 360 / azimuths
    return torch.as_tensor(azimuths).float().flatten()
