"""Complex numbers as pairs of reals.

The term of a complex tensor is that of its `view_as_real`, with a last axis for the two parts. It also knows
the terms that it was joined from, so that axis is built only where a graph takes or gives such a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from recurro.frontends.torch.sketch import Operand, Size, Sketch, Term, concat
from recurro.ir.dtype import DType


@dataclass(frozen=True)
class Complex:
    """Two terms of one dtype. No work is done on a part that is known to be zero."""

    real: Term
    imag: Term

    @staticmethod
    def inside(term: Term) -> Complex:
        """The parts along the last axis of a term."""
        real, imag = term.parts or [term.sliced(-1, n, n + 1).squeezed(-1) for n in range(2)]
        return Complex(replace(real, like=term.like), replace(imag, like=term.like))

    @staticmethod
    def of(sketch: Sketch, operand: Operand, dtype: DType) -> Complex:
        """Any operand of an op, with parts of that dtype."""
        if isinstance(operand, complex):
            return Complex(sketch.term(operand.real, dtype), sketch.term(operand.imag, dtype))
        if isinstance(operand, Term) and operand.like.is_complex():
            return Complex.inside(operand).each(lambda part: part.to(dtype))
        zero = sketch.term(0, dtype)
        if isinstance(operand, Term):
            zero = replace(zero.expanded(operand.shape), like=operand.like)
        return Complex(sketch.term(operand, dtype), zero)

    def joined(self) -> Term:
        """The term of the tensor, for parts of one shape."""
        whole = concat([self.real.unsqueezed(-1), self.imag.unsqueezed(-1)], -1)
        return replace(whole, parts=(self.real, self.imag))

    def each(self, function: Callable[[Term], Term]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def times(self, other: Complex, multiply: Callable[[Term, Term], Term]) -> Complex:
        """For any product that is linear in both factors."""

        def product(a: Term, b: Term) -> Term:
            return self._zero if a.is_zero or b.is_zero else multiply(a, b)

        return Complex(
            _difference(product(self.real, other.real), product(self.imag, other.imag)),
            _sum(product(self.real, other.imag), product(self.imag, other.real)),
        )

    def conjugate(self) -> Complex:
        return Complex(self.real, _difference(self._zero, self.imag))

    def turned(self, quarters: int) -> Complex:
        """Times that power of i."""
        once = Complex(_difference(self._zero, self.imag), self.real)
        return once.turned(quarters - 1) if quarters % 4 else self

    @property
    def _zero(self) -> Term:
        return self.real.sketch.term(0, self.real.dtype)

    def __add__(self, other: Complex) -> Complex:
        return Complex(_sum(self.real, other.real), _sum(self.imag, other.imag))

    def __sub__(self, other: Complex) -> Complex:
        return Complex(_difference(self.real, other.real), _difference(self.imag, other.imag))

    def __mul__(self, other: Complex) -> Complex:
        return self.times(other, Term.__mul__)

    def __truediv__(self, other: Complex) -> Complex:
        """The divisor is first divided by its larger part, so that no square overflows or vanishes."""
        if other.imag.is_zero:
            return self.each(lambda part: part if part.is_zero else part / other.real)
        unit = other.real.detached().apply("abs").pair("max", other.imag.detached().apply("abs"))
        near = other.each(lambda part: part / unit)
        divisor = (near.real * near.real + near.imag * near.imag) * unit
        return (self * near.conjugate()).each(lambda part: part / divisor)


def _sum(a: Term, b: Term) -> Term:
    return a if b.is_zero else b if a.is_zero else a + b


def _difference(a: Term, b: Term) -> Term:
    return a if b.is_zero else -b if a.is_zero else a - b


def stored_shape(tensor: torch.Tensor) -> tuple[Size, ...]:
    """The shape of its term."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def split(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """With two real tensors for each complex one."""
    return [part for x in tensors for part in ((x.real, x.imag) if x.is_complex() else (x,))]


def rejoined(parts: Sequence[torch.Tensor], models: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Undoes `split`, for tensors that are complex where the `models` are."""
    waiting = iter(parts)
    return [torch.complex(next(waiting), next(waiting)) if x.is_complex() else next(waiting) for x in models]
