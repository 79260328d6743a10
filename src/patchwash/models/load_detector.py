"""Object detectors by name."""

from pathlib import Path

from patchwash.models.detector import Detector
from patchwash.models.hugging_face_detector import load_hugging_face_detector
from patchwash.models.isolation import isolated
from patchwash.models.load import quiet


def load_detector(name: str | Path, size: int | None = None) -> Detector:
    with isolated(f"cannot load {name}"), quiet():
        return load_hugging_face_detector(str(name), size)
