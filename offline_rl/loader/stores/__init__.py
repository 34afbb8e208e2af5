"""Where a Loader's episodes are held: in memory, in a rolling pool, or in a live buffer."""
