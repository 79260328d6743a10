"""The audit of a detector against whole garments, on the built-in figure."""
