"""Decides whether a carry is a linear matrix state, however its step is spelled, and finds its form."""
