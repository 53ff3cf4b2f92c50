"""Rewrites translated kernels into fewer and simpler ones."""
