"""Defences crossed with attacks: running, metrics, sanity checks and the report."""
