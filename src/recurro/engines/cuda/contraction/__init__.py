"""Turns contractions into calls of cuBLASLt, or into tiled kernels."""
