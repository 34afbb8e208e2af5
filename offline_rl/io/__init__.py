"""Files to episodes, and back. Nothing here imports torch."""
