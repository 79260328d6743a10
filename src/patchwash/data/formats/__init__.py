"""One file per picture format: decode it without loss, and write it back as it was."""
