"""Rewrites contractions into forms that tiles take faster, before any is scheduled."""
