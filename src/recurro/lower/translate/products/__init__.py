"""Translates products and convolutions."""
