"""What the objects wear: controls and ready-made patches, and how they are put on."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.attacks.detector_patches import Plan
from patchwash.attacks.garments import is_garment
from patchwash.audit.detectors.outfit import Outfit
from patchwash.audit.detectors.photos import Photo
from patchwash.data.patch_file import StoredPatch, load_patches
from patchwash.errors import PatchwashError
from patchwash.images import round_to_8_bits
from patchwash.threats.printed import Printed
from patchwash.threats.worn import WEARER

CLEAN, GREY, RANDOM, TRAINED = "clean", "grey patch", "random patch", "trained patch"
METHOD = "detector-patch"

Patch = Outfit[Printed | None]


def controls(plan: Plan, seed: int) -> list[Patch]:
    blank = Printed(torch.zeros(3, *plan.piece), torch.ones(plan.piece))
    return [
        Outfit(CLEAN, "clean", None),
        Outfit(GREY, "control", blank.control("grey")),
        Outfit(RANDOM, "control", blank.control("random", seed)),
    ]


def load_flat(path: Path) -> list[StoredPatch]:
    stored = load_patches(path)
    if other := next(filter(is_garment, stored), None):
        raise PatchwashError(
            f"{other.name} is a garment's texture, not a flat patch: audit it with --threat garment"
        )
    return stored


def worn(patch: Patch, photo: Photo, plan: Plan, seed: int) -> Tensor:
    """The photo with the patch on every object. A seed gives all patches the same poses."""
    if patch.cloth is None or not len(photo.wearers):
        return photo.image
    threat, generator = plan.wear(patch.cloth), torch.Generator().manual_seed(seed)
    images, truth = photo.image[None], functional.pad(photo.wearers, (0, 1), value=WEARER)[None]
    draws = threat.draw(1, generator, images.device)
    attacked = threat.apply(threat.init(images, generator), images, truth, draws)
    return round_to_8_bits(attacked.images[0])
