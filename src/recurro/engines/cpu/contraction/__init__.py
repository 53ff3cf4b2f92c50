"""Schedules and writes matrix products and convolutions."""
