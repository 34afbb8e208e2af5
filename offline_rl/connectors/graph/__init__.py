"""Turns a list of connectors into a graph of stages, and computes columns with it."""
