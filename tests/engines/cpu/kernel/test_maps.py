"""Maps agree with NumPy, whatever their strides, sizes and folds."""

import itertools

import numpy as np
import pytest

from recurro.errors import InputError
from recurro.ir.dims import Symbol, total
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.scalar import Check, Choose, Convert, Fold, Let, Load, Number, Position, new_axis
from support.programs import RUNNABLE_TARGETS, Sketch, call, run

N, M = Symbol("n", 0).dim, Symbol("m", 0).dim
ZERO = Number(0.0, DType.F32)
SIZES = (0, 1, 2, 7, 8, 9, 31, 32, 33, 70)


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * 10).astype(dtype)


def axes_for(*shape):
    return tuple(new_axis(f"i{n}", size) for n, size in enumerate(shape))


def offset(indices, shape):
    result = 0
    for index, size in zip(indices, shape, strict=True):
        result = result * size + (index.dim if isinstance(index, Symbol) else index)
    return result


def fixed_and_symbolic(build, shapes, target=None):
    """Each shape, with a program compiled for it, and with one compiled for all."""
    general = build(*(N, M)[: len(shapes[0])], target)
    for shape in shapes:
        yield shape, general
        if all(shape):
            yield shape, build(*shape, target)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_a_broadcast_is_right_at_every_size(target):
    def build(n, m, target):
        sketch, (i, j) = Sketch(), axes_for(n, m)
        x, row, column, y = sketch.input(n, m), sketch.input(m), sketch.input(n), sketch.output(n, m)
        value = call("sub", call("mul", Load(x, i.dim * m + j.dim), Load(row, j.dim)), Load(column, i.dim))
        return sketch.compile(Map((i, j), (Store(y, i.dim * m + j.dim, value),)), target=target)

    for (n, m), compiled in fixed_and_symbolic(build, [*((3, m) for m in SIZES), (40, 2), (0, 9)], target):
        x, row, column = noise(n, m), noise(m), noise(n)
        np.testing.assert_array_equal(run(compiled, x, row, column)[0], x * row - column[:, None])


@pytest.mark.parametrize("parts", [2, 3, 4])
def test_short_rows_are_stored_interleaved(parts):
    def build(n, target):
        sketch, (i, j) = Sketch(), axes_for(n, parts)
        x, y = sketch.input(parts, n), sketch.output(n, parts)
        return sketch.compile(Map((i, j), (Store(y, i.dim * parts + j.dim, Load(x, j.dim * n + i.dim)),)))

    for (n,), compiled in fixed_and_symbolic(build, [(3,), (8,), (77,)]):
        np.testing.assert_array_equal(run(compiled, noise(parts, n))[0], noise(parts, n).T)


def test_a_remainder_that_is_constant_over_a_vector_needs_no_gather():
    sketch, (i, j) = Sketch(), axes_for(4, 96)
    x, y, flat = sketch.input(64), sketch.output(4, 96), i.dim * 96 + j.dim
    compiled = sketch.compile(Map((i, j), (Store(y, flat, Load(x, flat % 64)),)))
    assert "gather" not in compiled.code
    np.testing.assert_array_equal(run(compiled, noise(64))[0].ravel(), np.tile(noise(64), 6))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_tiles_are_transposed_for_loads_and_for_stores(target):
    def build(n, m, target):
        sketch, (i, j) = Sketch(), axes_for(n, m)
        a, b, y, z = sketch.input(n, m), sketch.input(m, n), sketch.output(n, m), sketch.output(m, n)
        along, across = i.dim * m + j.dim, j.dim * n + i.dim
        value = call("sub", Load(a, along), Load(b, across))
        return sketch.compile(Map((i, j), (Store(y, along, value), Store(z, across, value))), target=target)

    for (n, m), compiled in fixed_and_symbolic(build, [(3, 40), (40, 5), (19, 21), (16, 32)], target):
        a, b = noise(n, m), noise(m, n)
        for got, expected in zip(run(compiled, a, b), (a - b.T, a.T - b), strict=True):
            np.testing.assert_array_equal(got, expected)
    assert "transposed" in compiled.kernels[0].note


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.F16, DType.U8], ids=str)
@pytest.mark.parametrize("shape", [(3, 17, 9), (16, 2, 24), (33, 20, 3)], ids=str)
def test_every_transpose_is_right(shape, dtype):
    sketch, steps, orders = Sketch(), [], list(itertools.permutations(range(3)))
    x = sketch.input(*shape, dtype=dtype)
    for order in orders:
        moved = [shape[n] for n in order]
        axes, y = axes_for(*moved), sketch.output(*moved, dtype=dtype)
        source = offset([axes[order.index(n)] for n in range(3)], shape)
        steps.append(Map(axes, (Store(y, offset(axes, moved), Load(x, source)),)))
    array = np.abs(noise(*shape)).astype(dtype.numpy)
    for order, got in zip(orders, run(sketch.compile(*steps), array), strict=True):
        np.testing.assert_array_equal(got, array.transpose(order))


@pytest.mark.parametrize("step", [-5, -2, -1, 2, 3, 4, 7])
def test_strided_loads_and_stores_are_right(step):
    def build(n, target):
        sketch, (i,), (k,) = Sketch(), axes_for(n), axes_for(n * abs(step))
        sketch.input(n)
        x, picked, spread = sketch.input(n * abs(step)), sketch.output(n), sketch.output(n * abs(step))
        at = i.dim * step + (step < 0) * (n * abs(step) - 1)
        stores = (
            Store(picked, i.dim, call("abs", Load(x, at))),
            Store(spread, at, call("tanh", Load(x, i.dim))),
        )
        return sketch.compile(Map((k,), (Store(spread, k.dim, ZERO),)), Map((i,), stores))

    for (n,), compiled in fixed_and_symbolic(build, [(3,), (8,), (21,)]):
        x, expected = noise(n * abs(step)), np.zeros(n * abs(step))
        expected[::step] = np.tanh(x[:n])
        picked, spread = run(compiled, noise(n), x)
        np.testing.assert_array_equal(picked, np.abs(x[::step]))
        np.testing.assert_allclose(spread, expected, 1e-6)


def test_indexes_divide_toward_minus_infinity():
    formulas = [lambda i, m: (i - 20) // 3, lambda i, m: (i - 20) // 4, lambda i, m: (7 - i) % 5]
    formulas += [lambda i, m: (i - 20) // (m + 1), lambda i, m: i * i % (m + 2)]
    sketch, (i,) = Sketch(), axes_for(45)
    sketch.input(M)
    stores = [Store(sketch.output(45, dtype=DType.I64), i.dim, Position(f(i.dim, M))) for f in formulas]
    compiled = sketch.compile(Map((i,), tuple(stores)))
    for m in (0, 6):
        np.testing.assert_array_equal(run(compiled, noise(m)), [f(np.arange(45), m) for f in formulas])


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_padding_and_concatenation_choose_by_lane_and_by_row(target):
    def build(n, m, target):
        sketch, (i, j) = Sketch(), axes_for(n + 2, 2 * m + 3)
        a, b, y = sketch.input(n, m), sketch.input(m), sketch.output(n + 2, 2 * m + 3)
        left = Choose((i.dim - 1, n - i.dim, j.dim - 3), Load(a, (i.dim - 1) * m + j.dim - 3), ZERO)
        value = Choose((m + 2 - j.dim,), left, Load(b, j.dim - m - 3))
        return sketch.compile(Map((i, j), (Store(y, i.dim * (2 * m + 3) + j.dim, value),)), target=target)

    for (n, m), compiled in fixed_and_symbolic(build, [(2, 1), (3, 5), (30, 2), (2, 37), (4, 0)], target):
        a, b = noise(n, m), noise(m)
        expected = np.hstack([np.pad(a, ((1, 1), (3, 0))), np.tile(b, (n + 2, 1))])
        np.testing.assert_array_equal(run(compiled, a, b)[0], expected)


@pytest.mark.parametrize("dtype", [DType.F32, DType.I64], ids=str)
def test_folds_are_right_along_rows_columns_and_both(dtype):
    functions = {"add": np.sum, "max": np.max}

    def build(n, m, target):
        sketch, (i, j), steps = Sketch(), axes_for(n, m), []
        element = Load(sketch.input(n, m, dtype=dtype), i.dim * m + j.dim)
        for function, (kept, folded) in itertools.product(
            functions, [((i,), (j,)), ((j,), (i,)), ((), (i, j))]
        ):
            y = sketch.output(*(axis.high + 1 for axis in kept), dtype=dtype)
            steps.append(Map(kept, (Store(y, total(a.dim for a in kept), Fold(function, folded, element)),)))
        return sketch.compile(*steps)

    for shape, compiled in fixed_and_symbolic(build, [(2, 3), (9, 8), (5, 77), (70, 13), (2, 128)]):
        x = np.rint(noise(*shape)).astype(dtype.numpy) - 50
        if dtype.is_float:
            x[1, -1] = np.nan
        expected = [function(x, axis) for function in functions.values() for axis in (1, 0, None)]
        for got, right in zip(run(compiled, x), expected, strict=True):
            np.testing.assert_array_equal(got, right)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_a_softmax_with_nested_folds_is_right(target):
    def build(n, m, target):
        sketch, (i, j), f, g = Sketch(), axes_for(n, m), new_axis("f", m), new_axis("g", m)
        x, y = sketch.input(n, m), sketch.output(n, m)
        top = Fold("max", (f,), Load(x, i.dim * m + f.dim))
        own, other = (call("exp", call("sub", Load(x, i.dim * m + k.dim), top)) for k in (j, g))
        value = call("div", own, Fold("add", (g,), other))
        return sketch.compile(Map((i, j), (Store(y, i.dim * m + j.dim, value),)), target=target)

    for shape, compiled in fixed_and_symbolic(build, [(3, 2), (40, 3), (4, 19), (2, 100)], target):
        x = noise(*shape)
        powers = np.exp(x - x.max(1, keepdims=True))
        np.testing.assert_allclose(run(compiled, x)[0], powers / powers.sum(1, keepdims=True), 1e-5)


def test_a_padded_window_is_right_with_channels_first_and_last():
    def build(n, m, target):
        sketch, (i, j), tap = Sketch(), axes_for(n, m), new_axis("tap", 5)
        x, weights, steps = sketch.input(n, m), sketch.input(5), []
        for row, column in ((i.dim + tap.dim - 2, j.dim), (i.dim, j.dim + tap.dim - 2)):
            padded = Choose((row, n - 1 - row, column, m - 1 - column), Load(x, row * m + column), ZERO)
            value = Fold("add", (tap,), call("mul", padded, Load(weights, tap.dim)))
            steps.append(Map((i, j), (Store(sketch.output(n, m), i.dim * m + j.dim, value),)))
        return sketch.compile(*steps)

    for shape, compiled in fixed_and_symbolic(build, [(6, 5), (7, 43), (20, 16)]):
        x, weights = np.rint(noise(*shape)), np.rint(noise(5))
        expected = [np.apply_along_axis(np.correlate, axis, x, weights, "same") for axis in (0, 1)]
        np.testing.assert_array_equal(run(compiled, x, weights), expected)


@pytest.mark.parametrize("width", [1, 20])
def test_a_gather_checks_its_indices_and_reports_the_first_bad_one(width):
    sketch, (i, j), row = Sketch(), axes_for(N, width), new_axis("row", 10)
    indices, table, y = sketch.input(N, dtype=DType.I32), sketch.input(10, width), sketch.output(N, width)
    index = Check(Convert(Load(indices, i.dim), DType.I64), 0, 9, "the indices")
    value = Let(row, index, Load(table, row.dim * width + j.dim))
    compiled = sketch.compile(Map((i, j), (Store(y, i.dim * width + j.dim, value),)))
    for count in (3, 21):
        picks = np.arange(count, dtype=np.int32) * 7 % 10
        np.testing.assert_array_equal(run(compiled, picks, noise(10, width))[0], noise(10, width)[picks])
        picks[-2:] = 2**31 - 1, -5
        with pytest.raises(InputError, match="the indices: expected values from 0 to 9, got 2147483647"):
            run(compiled, picks, noise(10, width))


def test_a_check_that_is_not_chosen_does_not_fail():
    sketch, (i,) = Sketch(), axes_for(N)
    x, y = sketch.input(N, dtype=DType.I64), sketch.output(N, dtype=DType.I64)
    value = Choose((i.dim - 3,), Check(Load(x, i.dim), 1, 99, "x"), Number(-1, DType.I64))
    compiled = sketch.compile(Map((i,), (Store(y, i.dim, value),)))
    for count in (5, 20):
        assert run(compiled, np.arange(count) - 2)[0].tolist() == [-1, -1, -1, *range(1, count - 2)]


def test_an_ordered_map_sees_its_own_stores():
    sketch, (i,), (k,), place = Sketch(), axes_for(50), axes_for(4), new_axis("place", 4)
    x, places, y = sketch.input(50), sketch.input(50, dtype=DType.I64), sketch.output(4)
    value = call("add", Load(y, place.dim), Load(x, i.dim))
    add = Map((i,), (Store(y, place.dim, value, ((place, Load(places, i.dim)),)),), ordered=True)
    compiled = sketch.compile(Map((k,), (Store(y, k.dim, ZERO),)), add)
    values, bins = np.rint(noise(50)), np.arange(50) ** 2 % 7 % 4
    np.testing.assert_array_equal(run(compiled, values, bins)[0], np.bincount(bins, values, 4))
