"""Runs tasks in this process or on ray.data, and starts the private Ray."""
