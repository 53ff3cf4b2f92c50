"""Finds saved code in plans and in the disk cache, without importing the compiler."""
