"""The engines, which turn a graph of primitives into something that runs."""
