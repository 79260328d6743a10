"""Flags: scores that tell adversarial inputs from clean ones, and the attack that tests them."""

from patchwash.flag.base import Flag
from patchwash.flag.evasion import evade
from patchwash.flag.files import load, save
from patchwash.flag.subnetwork import Subnetwork

__all__ = ["Flag", "Subnetwork", "evade", "load", "save"]
