"""Training: one loop, and what prepares, watches and saves it."""
