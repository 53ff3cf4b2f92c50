"""Streams and pools, which keep a model's state from one frame to the next."""
