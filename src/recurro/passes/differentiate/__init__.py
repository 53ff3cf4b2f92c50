"""Differentiation of a graph of primitives."""

from recurro.passes.differentiate.deriving import derive, has_derivatives
from recurro.passes.differentiate.halves import Halves, differentiate

__all__ = ["Halves", "derive", "differentiate", "has_derivatives"]
