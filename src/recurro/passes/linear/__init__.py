"""Finds the carries of a scan that are linear, and takes them a chunk of steps at a time."""
