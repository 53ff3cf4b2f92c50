"""Seeded trials of hostile files and random graphs. `make stress` runs many, and the tests run a few."""
