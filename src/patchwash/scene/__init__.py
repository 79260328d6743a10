"""Warps, colour and camera effects."""
