"""One file an algorithm: its settings, its networks and its loss."""
