"""Chooses how a recurrence is spread over the GPU."""
