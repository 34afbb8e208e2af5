"""Plays an environment, and writes the play as a dataset."""
