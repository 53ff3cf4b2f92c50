"""Writes the graph in which a call stands for each loop."""
