"""Translates a graph of primitives into views and the kernels that store them."""
