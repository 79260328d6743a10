"""The classifier that an attack is aimed at."""

from contextlib import suppress
from typing import TYPE_CHECKING

from patchwash.errors import PatchwashError

if TYPE_CHECKING:
    from patchwash.models.classifier import Classifier


def load_for_attack(name: str, method: str) -> "Classifier":
    from patchwash.models.load import load_classifier

    try:
        return load_classifier(name)
    except PatchwashError as error:
        from patchwash.attacks.detector_patches import METHODS
        from patchwash.models.load_detector import is_detector

        detects = False
        with suppress(PatchwashError):  # the first message says more
            detects = is_detector(name)
        if not detects:
            raise
        raise PatchwashError(
            f"{method} needs a classifier, and {name} is an object detector: "
            f"attack it with {', '.join([*METHODS, 'garment', 'logo-3d'])}"
        ) from error
