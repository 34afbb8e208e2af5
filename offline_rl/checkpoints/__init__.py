"""Checkpoints on disk, and the run's folder that holds them."""
