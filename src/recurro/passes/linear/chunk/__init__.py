"""Builds the `ChunkScan` of a linear matrix state whose form is known."""
