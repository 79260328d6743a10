"""Remove adversarial patches from images and video, and audit models and defences."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from patchwash.version import __version__ as __version__

if TYPE_CHECKING:
    from patchwash import attacks, certify, flag, render, train
    from patchwash.audit.run import run_audit
    from patchwash.clean.cleaner import Cleaner
    from patchwash.errors import PatchwashError
    from patchwash.guard.guarded import Guard
    from patchwash.models.detectors.load_detector import load_detector
    from patchwash.models.detectors.yolo import YoloDetector
    from patchwash.models.load import load_classifier

__all__ = [
    "Cleaner",
    "Guard",
    "PatchwashError",
    "YoloDetector",
    "attacks",
    "certify",
    "flag",
    "load_classifier",
    "load_detector",
    "render",
    "run_audit",
    "train",
]

# Names resolve on first use, so that importing the package loads no heavy library.
_HOMES = {
    "Cleaner": "clean.cleaner",
    "Guard": "guard.guarded",
    "PatchwashError": "errors",
    "YoloDetector": "models.detectors.yolo",
    "load_classifier": "models.load",
    "load_detector": "models.detectors.load_detector",
    "run_audit": "audit.run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"patchwash.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"patchwash.{name}")
    raise AttributeError(f"module 'patchwash' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
