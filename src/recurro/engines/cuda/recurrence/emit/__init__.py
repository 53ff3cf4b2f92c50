"""Writes the CUDA C++ of a recurrence's persistent kernel."""
