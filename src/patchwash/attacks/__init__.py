"""Attacks, for testing systems that you own or may test."""

from patchwash.attacks.auto_pgd import apgd
from patchwash.attacks.fixed_budget import bim, fgsm, least_likely, pgd
from patchwash.attacks.random_search import patch_search
from patchwash.attacks.ready_made import paste_patch
from patchwash.attacks.result import GradientError
from patchwash.attacks.trained_patch import lavan, universal_patch
from patchwash.attacks.whole_image import eot_image
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose

__all__ = [
    "Camera",
    "GradientError",
    "Pose",
    "apgd",
    "bim",
    "eot_image",
    "fgsm",
    "lavan",
    "least_likely",
    "paste_patch",
    "patch_search",
    "pgd",
    "universal_patch",
]
