"""Analyses and rewrites of recurrences that both native engines use."""
