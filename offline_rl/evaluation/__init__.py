"""Evaluates a policy, in an environment, or on logged data."""
