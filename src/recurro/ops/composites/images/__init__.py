"""The ops that resample an image or move its blocks."""
