"""Finds, or else compiles, the code that accepts a call's shapes."""
