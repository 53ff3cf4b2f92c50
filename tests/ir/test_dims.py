"""Symbolic integers agree with Python's, and prove what shapes and index maps need."""

import operator
import random

from recurro.ir.dims import (
    Symbol,
    as_symbol,
    bounds,
    evaluate,
    maximum,
    minimum,
    provably_nonnegative,
    stride_of,
)

T, B = Symbol("T").dim, Symbol("B").dim


def axis(name, extent):
    return Symbol(name, 0, extent - 1).dim


def test_equal_polynomials_are_the_same_dim():
    assert (T + 1) * (B - 1) == T * B + B - T - 1
    assert T - T == 0
    assert (4 * T + 6) // 2 == 2 * T + 3
    assert T // 2 // 3 == T // 6
    assert T * B * 8 // (2 * B) == 4 * T


def test_a_flat_index_comes_apart_again_under_symbolic_sizes():
    i, j = axis("i", B), axis("j", T + 2)
    flat = i * (T + 2) + j
    assert (flat // (T + 2), flat % (T + 2)) == (i, j)


def test_a_remainder_has_the_bounds_of_its_divisor():
    assert bounds(T % 6) == (0, 5)
    assert provably_nonnegative(T - T // 2)
    assert provably_nonnegative(B * T - T)
    assert not provably_nonnegative(T - B)


def test_only_linear_indices_have_a_stride():
    i = axis("i", 100)
    assert stride_of(3 * i * T + B, as_symbol(i)) == 3 * T
    assert stride_of(B, as_symbol(i)) == 0
    assert stride_of(i // 3, as_symbol(i)) is None


def test_random_expressions_evaluate_as_integers_do_and_keep_within_their_bounds():
    rng = random.Random(0)
    n = Symbol("n", 2, 9)
    symbols = [n, Symbol("m", 2, 40), Symbol("i", 0, n.dim - 1), Symbol("j", 0, 5)]
    for _ in range(1500):
        values = {}
        for symbol in symbols:
            values[symbol] = rng.randint(symbol.low, evaluate(symbol.high, values))
        pool = [(s.dim, values[s]) for s in symbols] + [(k, k) for k in rng.sample(range(-4, 13), 3)]
        for _ in range(7):
            (a, x), (b, y) = rng.choice(pool[-4:] + pool[:4]), rng.choice(pool)
            choices = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
            choices += [(minimum, min), (maximum, max)]
            if bounds(b)[0] > 0:
                choices += [(operator.floordiv,) * 2, (operator.mod,) * 2] * 3
            symbolic, plain = rng.choice(choices)
            dim, value = symbolic(a, b), plain(x, y)
            assert evaluate(dim, values) == value
            assert bounds(dim)[0] <= value <= bounds(dim)[1]
            assert value >= 0 or not provably_nonnegative(dim)
            pool.append((dim, value))
