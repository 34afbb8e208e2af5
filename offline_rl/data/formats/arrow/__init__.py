"""What an Arrow table may hold, be it from Parquet, from ray.data or from a user."""
