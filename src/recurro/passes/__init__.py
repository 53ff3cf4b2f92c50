"""Transformations from graph to graph."""
