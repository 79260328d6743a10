"""Models by name, and safe ways to run them."""
