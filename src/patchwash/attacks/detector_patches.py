"""Patches and textures that hide objects from detectors, worn flat on their boxes.

Thys, Van Ranst and Goedeme, "Fooling Automated Surveillance Cameras" (2019); Xu et al.,
"Adversarial T-shirt!" (2020); Hu et al., "Adversarial Texture for Fooling Person Detectors" (2022).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.crops import Crops
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.result import PASS_AS_DEFENSE, PatchResult
from patchwash.attacks.vanish import Vanish
from patchwash.attacks.wearing import Search, Trained, shared_out, train_pattern
from patchwash.errors import PatchwashError, check_choice
from patchwash.images import as_float, check_images, round_to_8_bits
from patchwash.models.detectors.detection_metrics import found_again
from patchwash.models.detectors.detector import Detections, Detector
from patchwash.scene.camera import Camera
from patchwash.scene.tps import ClothWarp
from patchwash.threats.look import Look
from patchwash.threats.on_boxes import OnBoxes
from patchwash.threats.pattern import Size, with_long_side
from patchwash.threats.printed import Printed

THRESHOLD = 0.5  #: a box counts above this score
LOW_SCORE = 0.01  #: AP needs the unsure boxes too
_CHUNK = 16
_LONGEST_PIECE = 4096
_NOT_DESCRIBED = ("defense", "on_step", "picture", "pattern", "printer")

LIGHT_ONLY = Camera(blur=(0, 0), noise=0, jpeg=None)
_LIT = {"camera": LIGHT_ONLY}
# Their non-printability has weight 0.01, but is a mean over the three channels as well.
_THYS = _LIT | {"grain": 0.1, "tv_weight": 2.5, "tv_floor": 0.1, "print_weight": 0.01 / 3}
_CLOTH = _LIT | {"grain": 0.1, "warp": ClothWarp()}
_TEXTURE = _CLOTH | {"scale": 0.45}  # any cut of it must work, so it needs a coat's area
#: Each method is a set of defaults.
METHODS: dict[str, dict[str, Any]] = {
    "detector-patch": _LIT,
    "thys": _THYS | {"score": "objectness", "pick": "top", "scale": 0.2},
    "t-shirt": _CLOTH | {"camera": Camera(), "ambient": 0.3},
    **{form: _TEXTURE | {"form": form} for form in ("rca", "tca")},
    # The generator draws shapes of about 32 px, so a larger piece shows only their grain.
    **{form: _TEXTURE | {"form": form, "patch_size": 32} for form in ("ega", "tc-ega")},
}


@dataclass(frozen=True)
class DetectorResult(PatchResult):
    """One entry per object, in its crop. `success`: no box is left that overlaps it at IoU 0.1."""

    REMEDY = PASS_AS_DEFENSE

    boxes: Tensor  #: N x 4: the object in its crop
    found: Tensor  #: a box still overlaps it at IoU 0.5, so the mean is the recall
    found_clean: Tensor  #: likewise, without the patch
    texture: Callable[[Size], Tensor] = field(repr=False)  #: the pattern at any (height, width)


class Tried(NamedTuple):
    """A few crops, as a file would hold them, and what the real pipeline finds there."""

    images: Tensor
    mask: Tensor
    truth: Tensor
    detections: list[Detections]

    def found(self, iou: float) -> Tensor:
        pairs = zip(self.detections, self.truth[:, :1, :4], strict=True)
        return torch.cat([found_again(seen, box, iou, THRESHOLD) for seen, box in pairs])


class Pictures(Protocol):
    """Whatever gives random pictures of wearers to train on."""

    def sample(self, count: int, generator: torch.Generator, device: torch.device) -> Batch: ...


@dataclass(frozen=True)
class Plan:
    """One attack's settings, checked."""

    look: Look
    goal: Vanish
    search: Search
    wear: Callable[..., OnBoxes]
    piece: Size

    @classmethod
    def of(cls, method: str, **options: Any) -> "Plan":
        check_choice("method", method, METHODS)
        if options.get("tv_weight") == 0:  # a method's floor goes with its weight
            options.setdefault("tv_floor", 0.0)
        options = METHODS[method] | options
        patch_size = options.pop("patch_size", 64)
        look, goal, search, worn = shared_out(options, Look, Vanish, Search, OnBoxes)
        piece = (patch_size, patch_size) if isinstance(patch_size, int) else patch_size
        if (picture := look.get("picture")) is not None and isinstance(patch_size, int):
            piece = with_long_side(picture.shape, patch_size)
        if max(piece) > _LONGEST_PIECE:
            raise PatchwashError(f"patch_size must be at most {_LONGEST_PIECE}, not {patch_size}")
        plan = cls(Look(**look), Vanish(**goal), Search(**search), partial(OnBoxes, **worn), piece)
        plan.wear(plan.look.pattern(piece))
        return plan

    def describe(self) -> dict[str, Any]:
        """The settings as JSON, without the defence and the user's picture and measurements."""
        worn = self.wear(self.look.pattern(self.piece))
        settings = vars(self.search) | vars(self.goal) | vars(self.look) | vars(worn)
        return {n: v for n, v in settings.items() if n not in _NOT_DESCRIBED} | {
            "form": Path(self.look.form).name,
            "camera": worn.camera and asdict(worn.camera),
            "warp": worn.warp and ("measured" if worn.warp.frames else worn.warp.strength),
            "palette": worn.palette if worn.print_weight else None,
        }

    def train(self, victim: DetectorVictim, shown: Pictures, generator: torch.Generator) -> Trained:
        """Inside a session."""
        sample = partial(shown.sample, self.search.batch_size, generator, victim.device)
        return train_pattern(
            victim, self.look, self.piece, self.wear, self.goal, self.search, sample, generator
        )


def detector_patch(
    detector: Detector | Sequence[Detector],
    images: Tensor | Sequence[Tensor],
    boxes: Sequence[Tensor] | None = None,
    *,
    label: int | str = "person",
    method: str = "detector-patch",
    size: int = 256,
    seed: int = 0,
    **options: Any,
) -> DetectorResult:
    """Train one pattern that hides the objects of a class, in crops of `size` px around each.

    `boxes` holds each image's M x 4 objects; by default, those that the detector finds. The result
    is measured on these same objects: use `patchwash audit --patches` to try it on others.
    """
    plan = Plan.of(method, **options)
    victim = DetectorVictim(detector, label, plan.search.defense, plan.search.bfloat16)
    for image in images:
        check_images(image[None] if isinstance(image, Tensor) else image)
    with victim.session(seed, victim.device) as generator:
        crops = Crops(images, own_boxes(victim, images) if boxes is None else boxes, size)
        trained = plan.train(victim, crops, generator)
        printed = Printed.of(trained.pattern, trained.parameters)
        clean = torch.cat([part.found(0.5) for part in try_on(victim, crops, None, seed)])
        parts = list(try_on(victim, crops, plan.wear(printed), seed))
    mask, success = torch.cat([p.mask for p in parts]), ~torch.cat([p.found(0.1) for p in parts])
    passes = plan.search.steps * plan.search.batch_size
    return DetectorResult(
        images=torch.cat([part.images for part in parts]),
        success=success,
        distance=(mask > 0).float().mean((1, 2, 3)),
        queries=torch.full_like(success, 2 + passes // len(crops), dtype=torch.long),
        inconclusive=~success & trained.blind,
        mask=mask,
        patch=printed.colours,
        outline=printed.alpha,
        boxes=torch.cat([part.truth[:, 0, :4] for part in parts]),
        found=torch.cat([part.found(0.5) for part in parts]),
        found_clean=clean,
        texture=partial(trained.pattern.picture, trained.parameters),
    ).checked()


def own_boxes(victim: DetectorVictim, images: Iterable[Tensor]) -> list[Tensor]:
    """What the first detector finds in the clean photos, to stand in for labels."""
    bare = DetectorVictim(victim.detectors[0], victim.labels[0])
    device = victim.device
    boxes = [bare.detections(as_float(i[None]).to(device), THRESHOLD)[0]["boxes"] for i in images]
    if not any(map(len, boxes)):
        raise PatchwashError(f"the detector finds no {victim.class_name!r} in these photos")
    return boxes


def try_on(
    victim: DetectorVictim, crops: Crops, threat: OnBoxes | None, seed: int
) -> Iterator[Tried]:
    """Every crop with a `Printed` pattern, or none. A seed gives all patterns the same poses."""
    device, generator = victim.device, torch.Generator().manual_seed(seed)
    for first in range(0, len(crops), _CHUNK):
        batch = crops.fixed(range(len(crops))[first : first + _CHUNK], device)
        images, mask = batch.images, torch.zeros_like(batch.images[:, :1])
        if threat:
            draws = threat.draw(len(batch), generator, device)
            images, mask, _ = threat.apply(
                threat.init(images, generator), images, batch.labels, draws
            )
        images = round_to_8_bits(images)
        yield Tried(images, mask, batch.labels, victim.detections(images, LOW_SCORE))
