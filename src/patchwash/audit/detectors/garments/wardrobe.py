"""What the figure wears: controls and ready-made garments."""

import warnings
from pathlib import Path

from torch import Tensor

from patchwash.attacks.garment_recall import garment_texture
from patchwash.attacks.garments import is_garment
from patchwash.audit.detectors.outfit import Outfit, ready_made
from patchwash.data.patch_file import load_patches
from patchwash.errors import PatchwashError

PLAIN, RANDOM, TRAINED = "plain clothes", "random garment", "trained garment"

Garment = Outfit[Tensor]


def controls(seed: int) -> list[Garment]:
    return [
        Outfit(PLAIN, "clean", garment_texture("plain")),
        Outfit(RANDOM, "control", garment_texture("random", seed)),
    ]


def load_garments(path: Path) -> list[Garment]:
    pictures = load_patches(path)
    stored = list(filter(is_garment, pictures))
    if not stored:
        raise PatchwashError(
            f"found no texture from `patchwash attack garment` or `logo-3d` in {path}: "
            "audit flat patches with --threat patch"
        )
    if others := len(pictures) - len(stored):
        warnings.warn(f"left out, as not garments: {others} picture(s) in {path}", stacklevel=1)
    return ready_made([(each.name, garment_texture(each.colours)) for each in stored])
