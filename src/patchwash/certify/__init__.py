"""Certificates: proofs that no attack within a stated threat changes a prediction."""

from patchwash.certify.certificate import Certificate
from patchwash.certify.double_masking import PatchCleanser, patch_cleanser

__all__ = ["Certificate", "PatchCleanser", "patch_cleanser"]
