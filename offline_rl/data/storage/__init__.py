"""Finds, opens and downloads files."""
