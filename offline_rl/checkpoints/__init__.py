"""Checkpoints: what they hold, the folder they live in, and loading a policy from one."""
