"""Finds out whether a cell's Python does anything besides computing its results."""
