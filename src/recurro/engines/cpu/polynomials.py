"""Derives the polynomials of the elementary functions from their series, in exact arithmetic."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from math import comb, factorial

from recurro.engines.cpu.writer import Operand, Value


@functools.cache
def economised(term: Callable[[int], Fraction], low: float, high: float, error: float) -> tuple[float, ...]:
    """The coefficients of a short polynomial within `error` of the sum of term(n) * x**n on low..high.

    This is Chebyshev economisation: the highest power is replaced by lower ones for as long as the error
    allows, which comes close to the best polynomial of each degree.
    """
    start, stop = (Fraction(round(end * 1024), 1024) for end in (low, high))
    series = [term(0)]
    while abs(series[-1]) * max(-low, high) ** (len(series) - 1) > error / 64:
        series.append(term(len(series)))
    # Chebyshev's polynomials in u = scale * x + shift, which runs from -1 to 1.
    scale, shift = 2 / (stop - start), (start + stop) / (start - stop)
    chebyshev, zero = [[Fraction(1)], [shift, scale]], Fraction(0)
    while len(chebyshev) < len(series):
        older, old = chebyshev[-2:]
        columns = zip([zero, *old], [*old, zero], [*older, zero, zero], strict=True)
        chebyshev.append([2 * (scale * a + shift * b) - c for a, b, c in columns])
    while abs(weight := series[-1] / chebyshev[len(series) - 1][-1]) < error:
        error -= abs(weight)
        series = [a - weight * b for a, b in zip(series[:-1], chebyshev[len(series) - 1], strict=False)]
    return tuple(map(float, series))


def pade_of_exp(degree: int) -> list[float]:
    """The coefficients of P, where exp(x) is close to P(x) / P(-x)."""
    return [comb(degree, n) * factorial(2 * degree - n) / factorial(2 * degree) for n in range(degree + 1)]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant comes first."""
    result: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x.code.fma(result, x, coefficient)
    assert isinstance(result, Value)
    return result
