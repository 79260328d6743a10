"""The steps of `bake_figure.py`."""
