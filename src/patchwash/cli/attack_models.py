"""The models and the defence that an attack is aimed at."""

from contextlib import suppress
from typing import TYPE_CHECKING

from patchwash.errors import PatchwashError

if TYPE_CHECKING:
    import torch
    from torch import nn

    from patchwash.models.classifier import Classifier
    from patchwash.models.detectors.detector import Detector


def load_for_attack(name: str, method: str) -> "Classifier":
    from patchwash.models.load import load_classifier

    try:
        return load_classifier(name)
    except PatchwashError as error:
        from patchwash.attacks.detector_patches import METHODS
        from patchwash.models.detectors.load_detector import is_detector

        detects = False
        with suppress(PatchwashError):  # the first message says more
            detects = is_detector(name)
        if not detects:
            raise
        raise PatchwashError(
            f"{method} needs a classifier, and {name} is an object detector: "
            f"attack it with {', '.join([*METHODS, 'garment', 'logo-3d'])}"
        ) from error


def load_sized(name: str, size: int, method: str, instead: str = "universal-patch") -> "Detector":
    """The detector, seeing `size` pixels unless it chooses for itself."""
    from patchwash.models.detectors.load_detector import is_detector, load_detector
    from patchwash.models.load import WEIGHT_FILES

    try:
        detector = load_detector(name)
    except PatchwashError as error:
        if name.lower().endswith((".py", *WEIGHT_FILES)) or is_detector(name):
            raise
        raise PatchwashError(
            f"{method} needs an object detector, and {name} does not open as one: "
            f"attack a classifier with {instead}"
        ) from error
    return load_detector(detector, size) if hasattr(detector, "size") else detector


def load_defense(name: str | None, device: "torch.device") -> "nn.Module | None":
    from patchwash.attacks.named_defense import defense_by_name

    defense = defense_by_name(name) if name else None
    return None if defense is None else defense.to(device)
