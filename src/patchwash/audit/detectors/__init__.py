"""The audit of an object detector. What differs by threat is in `patches` and `garments`."""
