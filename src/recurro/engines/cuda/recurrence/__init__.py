"""Turns each recurrence into one persistent kernel."""
