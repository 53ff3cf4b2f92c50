"""Schedules and writes the kernels of maps."""
