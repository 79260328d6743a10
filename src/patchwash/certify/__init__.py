"""Certificates: proofs that no attack within a stated threat changes a prediction."""

from patchwash.certify.certificate import Certificate
from patchwash.certify.double_masking import PatchCleanser, patch_cleanser
from patchwash.certify.intervals import MarginBound, ibp, output_bounds
from patchwash.certify.lipschitz_bounds import lipschitz, operator_norm
from patchwash.certify.noise_radius import pixel_dp
from patchwash.certify.penalty import LipschitzPenalty
from patchwash.certify.verification import exact

__all__ = [
    "Certificate",
    "LipschitzPenalty",
    "MarginBound",
    "PatchCleanser",
    "exact",
    "ibp",
    "lipschitz",
    "operator_norm",
    "output_bounds",
    "patch_cleanser",
    "pixel_dp",
]
