"""A trained policy: building it from a checkpoint, acting with it, and exporting it."""
