"""Reverse-mode differentiation of a graph of primitives."""

from recurro.passes.differentiate.halves import Halves, differentiate

__all__ = ["Halves", "differentiate"]
