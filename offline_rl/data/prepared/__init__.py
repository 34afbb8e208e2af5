"""Prepared data: its shards, their manifest, and the cache that holds them."""
