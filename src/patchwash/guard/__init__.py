"""A classifier that does not let one small region dictate its answer."""
