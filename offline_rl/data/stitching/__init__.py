"""From steps, in any order and any files, to whole episodes."""
