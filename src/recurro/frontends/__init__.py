"""Translators from the ways a model can arrive to a source graph."""
