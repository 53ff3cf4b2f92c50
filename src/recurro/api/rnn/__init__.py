"""The layer primitive."""
