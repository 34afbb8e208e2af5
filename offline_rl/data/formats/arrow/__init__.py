"""Turns Arrow tables into blocks, whether they come from Parquet, ray.data or a user."""
