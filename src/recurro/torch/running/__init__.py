"""Runs the compiled passes of any layer on torch's tensors, eagerly or as ops."""
