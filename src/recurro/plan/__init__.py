"""Saved graphs and plans: their schema, their container, and the disk cache."""
