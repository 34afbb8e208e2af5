"""Gymnasium environments: what an id means, and their spaces in our terms."""
