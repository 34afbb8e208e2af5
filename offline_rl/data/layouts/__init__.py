"""How a project arranges episodes in records or rows. Several formats may share a layout."""
