"""Runs a model as a chain of segments, each on an engine or on the host."""
