"""Programs for working on recurro, which are not installed with it."""
