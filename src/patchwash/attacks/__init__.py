"""Attacks, for testing systems that you own or may test."""

from patchwash.attacks.auto_pgd import apgd
from patchwash.attacks.boundary_walk import boundary
from patchwash.attacks.box_lbfgs import lbfgs
from patchwash.attacks.carlini import carlini_wagner
from patchwash.attacks.coordinate_descent import zoo
from patchwash.attacks.deep_fool import deepfool
from patchwash.attacks.detector_patches import detector_patch
from patchwash.attacks.estimated_gradient import bandits, spsa
from patchwash.attacks.fast_minimum_norm import fmn
from patchwash.attacks.fixed_budget import bim, fgsm, least_likely, pgd
from patchwash.attacks.garment_recall import measure_garment
from patchwash.attacks.garments import garment, logo_3d
from patchwash.attacks.pixel_evolution import one_pixel
from patchwash.attacks.random_search import patch_search
from patchwash.attacks.ready_made import paste_patch
from patchwash.attacks.result import GradientError
from patchwash.attacks.saliency import jsma
from patchwash.attacks.square_search import square
from patchwash.attacks.substitute_training import train_substitute
from patchwash.attacks.textured_mesh import eot_3d
from patchwash.attacks.trained_patch import lavan, universal_patch
from patchwash.attacks.transferability import kappa_curve, transfer_matrix
from patchwash.attacks.transferred import substitute, transfer
from patchwash.attacks.universal import boundary_spectrum, universal_perturbation
from patchwash.attacks.whole_image import eot_image
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose
from patchwash.scene.printer import PrinterMap
from patchwash.scene.tps import ClothWarp
from patchwash.threats.repainted import Orbit

__all__ = [
    "Camera",
    "ClothWarp",
    "GradientError",
    "Orbit",
    "Pose",
    "PrinterMap",
    "apgd",
    "bandits",
    "bim",
    "boundary",
    "boundary_spectrum",
    "carlini_wagner",
    "deepfool",
    "detector_patch",
    "eot_3d",
    "eot_image",
    "fgsm",
    "fmn",
    "garment",
    "jsma",
    "kappa_curve",
    "lavan",
    "lbfgs",
    "least_likely",
    "logo_3d",
    "measure_garment",
    "one_pixel",
    "paste_patch",
    "patch_search",
    "pgd",
    "spsa",
    "square",
    "substitute",
    "train_substitute",
    "transfer",
    "transfer_matrix",
    "universal_patch",
    "universal_perturbation",
    "zoo",
]
