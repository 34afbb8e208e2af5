"""From episodes to batches of tensors: the Loader, its stores and its samplers."""
