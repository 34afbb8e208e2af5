"""Environments: what an id means, and the players that `record` ships with."""
