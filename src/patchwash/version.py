"""The version, for hatch and for every layer."""

__version__ = "0.1.0"
