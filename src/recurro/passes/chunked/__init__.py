"""Passes that fit each `ChunkScan` to a GPU, which runs one as a kernel with a block for each item."""
