"""The audit of object detectors."""
