"""Winograd's transforms for a filter of three taps: in float32, or exactly in integers.

Integers are transformed in 16 bits, and their sums may wrap around. Those come out as a multiple of the
result, whose odd factor has an inverse modulo 2^32. So only the result times a power of two has to fit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from recurro.ir.dtype import Array, DType
from recurro.lower.scalar import Apply, Scalar, added
from recurro.lower.views import number
from recurro.ops.primitives.pointwise import widened

LENGTHS = (2, 4)
#: Exact transforms take differences of bytes, and results of less than this. The longest tile makes the
#: first 100 times larger, which 16 bits hold, and the second 64 times.
RESULT_LIMIT = 1 << 25

Tile: TypeAlias = Sequence[Sequence[Scalar]]


@dataclass(frozen=True)
class Transform:
    """The transforms along one axis of a tile, which has `length` results."""

    length: int
    is_exact: bool

    @property
    def points(self) -> tuple[float, ...]:
        """Those besides 0, infinity and their own negatives. The last pair loses about a third as much to
        rounding as 1 and 2 would."""
        return (1,) if self.length == 2 else (1, 2) if self.is_exact else (0.625, 1.5)

    @property
    def roots(self) -> list[float]:
        return [0.0, *(sign * point for point in self.points for sign in (1, -1))]

    @cached_property
    def divisors(self) -> list[float]:
        """Those of Lagrange's basis."""
        return [math.prod(r - other for other in self.roots if other != r) for r in self.roots]

    @property
    def scale(self) -> int:
        """What the results come out multiplied by, so that no filter's transform has a fraction."""
        return math.lcm(*map(int, self.divisors)) if self.is_exact else 1

    def filter_matrix(self) -> Array:
        """It takes on the divisors, so that the other two transforms need none."""
        rows = (
            np.power(r, range(3)) * self.scale / d for r, d in zip(self.roots, self.divisors, strict=True)
        )
        return np.array([*rows, [0, 0, 1]])

    def evaluate(self, inputs: Sequence[Scalar]) -> list[Scalar]:
        """Transforms one line of an input tile. A point and its negative share their even and odd terms, but
        for the sign of one."""
        results: list[Scalar] = []
        for left_out in (*self.roots, None):
            if left_out:
                mirrored = self._basis(abs(left_out))
                even, odd = (_combined(mirrored[n::2], inputs[n::2]) for n in (0, 1))
                results.append(Apply("add" if left_out > 0 else "sub", (even, odd)))
            else:
                results.append(_combined(self._basis(left_out), inputs))
        return results

    def interpolate(self, sums: Sequence[Scalar]) -> list[Scalar]:
        """Transforms one line of sums back into results."""
        at_zero, *pairs, at_infinity = sums
        results = []
        for n in range(self.length):
            sides = zip(pairs[::2], pairs[1::2], strict=True)
            folded = [Apply("sub" if n % 2 else "add", pair) for pair in sides]
            weights = [n == 0, self.scale * (n == self.length - 1), *(point**n for point in self.points)]
            results.append(_combined(weights, [at_zero, at_infinity, *folded]))
        return results

    def _basis(self, left_out: float | None) -> Array:
        """The coefficients of the polynomial that has all the roots but one."""
        return polyfromroots([r for r in self.roots if r != left_out])


def spectra_of(filters: Array, down: Transform, across: Transform) -> Array:
    """The transformed filters as [spot][channel][output], worked out in float64 a channel at a time."""
    transform, (outputs, channels) = np.kron(down.filter_matrix(), across.filter_matrix()), filters.shape[:2]
    taps = widened(filters).reshape(outputs, channels, -1)
    spectra = np.empty((len(transform), channels, outputs), np.int16 if down.is_exact else np.float32)
    for channel in range(channels):
        spectra[:, channel] = transform @ taps[:, channel].T
    return spectra


def evaluated(tile: Tile, down: Transform, across: Transform) -> Tile:
    columns = [down.evaluate(column) for column in zip(*tile, strict=True)]
    return [across.evaluate(row) for row in zip(*columns, strict=True)]


def interpolated(sums: Tile, down: Transform, across: Transform) -> Tile:
    columns = [down.interpolate(column) for column in zip(*sums, strict=True)]
    rows = (across.interpolate(row) for row in zip(*columns, strict=True))
    return [[_divided(x, down.scale * across.scale) for x in row] for row in rows]


def _divided(multiple: Scalar, scale: int) -> Scalar:
    if scale == 1:
        return multiple
    twos = (scale & -scale).bit_length() - 1
    inverse = pow(scale >> twos, -1, 1 << 32)
    return Apply("shr", (_combined([inverse], [multiple]), number(twos, DType.I32)))


def _combined(weights: Sequence[float] | Array, values: Sequence[Scalar]) -> Scalar:
    terms = (
        value if weight == 1 else Apply("mul", (value, number(weight, value.dtype)))
        for weight, value in zip(weights, values, strict=False)
        if weight
    )
    return added(terms)
