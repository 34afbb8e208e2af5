"""The one pass that reads, checks, decodes and packs a source, into memory or into shards."""
