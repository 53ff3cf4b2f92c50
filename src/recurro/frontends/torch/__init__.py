"""Traces torch code into source graphs."""
