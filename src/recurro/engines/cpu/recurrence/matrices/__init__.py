"""Recurrences whose state is a matrix. They take one row at a time, which stays in the nearest cache."""
