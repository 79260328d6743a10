"""The audit of a detector against flat patches, on the objects in whole photos."""
