"""From a source of episodes to batches of tensors."""
