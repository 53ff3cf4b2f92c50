"""Writes what outlives the process: plans, cached imports and objects for C."""
