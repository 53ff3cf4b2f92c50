"""Translates the primitives that have regions: scans, loops, branches and measured sizes."""
