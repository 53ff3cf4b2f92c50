"""Derives the polynomials and the constants of the elementary functions."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from math import comb, erfc, exp, factorial

import numpy as np

from recurro.engines.cpu.llvm.writer import LlvmValue, Operand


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


@functools.cache
def erfc_ratio(limit: float, epsilon: float) -> tuple[float, float, tuple[float, ...]]:
    """c, r and P, where (1 + 2x) exp(x²) erfc(x) is P(r x / (x + c) - 1) within about `epsilon` on 0..limit.

    This is Shepherd and Laframboise's form, which stays near 1. It is so smooth that P, fitted where erfc is
    a normal float64, holds a little further too.
    """
    chebyshev, centre, end = np.polynomial.chebyshev, 3.75, min(limit, 26.5)
    rate = 2 * (end + centre) / end

    def ratio(u: float) -> float:
        x = centre * (u + 1) / (rate - u - 1)
        square = Fraction(x) ** 2
        return (1 + 2 * x) * erfc(x) * exp(square) * (1 + float(square - Fraction(float(square))))

    # Many points average out the rounding of each, and a second fit takes up that of the first.
    points, series = chebyshev.chebpts1(512), np.zeros(25)
    values = np.array(list(map(ratio, points)))
    for _ in range(2):
        series += chebyshev.chebfit(points, values - chebyshev.chebval(points, series), len(series) - 1)
    return centre, rate, tuple(chebyshev.cheb2poly(chebyshev.chebtrim(series, epsilon / 2)).tolist())


@functools.cache
def digits_of_inverse_pi(bits: int, count: int) -> tuple[int, ...]:
    """The first `count` digits of 1/π in base 2**bits, from Machin's formula."""
    places = bits * count + 64

    def inverse_arctangent(n: int) -> int:
        return sum((1 << places) // (n * (-n * n) ** k * (2 * k + 1)) for k in range(places // 4))

    inverse = (1 << places + bits * count) // (16 * inverse_arctangent(5) - 4 * inverse_arctangent(239))
    return tuple(inverse >> bits * n & (1 << bits) - 1 for n in reversed(range(count)))


def polynomial(x: LlvmValue, coefficients: Sequence[float]) -> LlvmValue:
    """Writes a polynomial in `x` by Horner's rule. The constant is the first of the coefficients."""
    result: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x.code.fma(result, x, coefficient)
    assert isinstance(result, LlvmValue)
    return result
