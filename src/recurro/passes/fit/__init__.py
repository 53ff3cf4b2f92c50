"""Passes that fit each `ChunkScan` to an engine. A GPU runs one as a kernel with a block for each item."""
