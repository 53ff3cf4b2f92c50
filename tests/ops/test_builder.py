"""The builder folds what is known, and keeps regions closed."""

import numpy as np
import pytest

from recurro.errors import ModelError, NeedsDataError, ShapeError
from recurro.ir.dims import Symbol, evaluate
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops import array as a
from recurro.ops.builder import Builder, pointwise
from recurro.ops.control import branch, scan
from recurro.ops.folding import MAX_FOLDED

N = Symbol("n")


@pytest.fixture
def builder():
    return Builder(Guards({N: 7}))


def tensor(builder, *shape, dtype=DType.F32):
    return builder.input(TensorType(dtype, shape))


def test_work_on_constants_leaves_one_constant(builder):
    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    w = builder.constant(weights)
    graph = builder.finish([a.concat([w, w * 2], 0) @ a.transpose(w, (1, 0))])
    (node,) = graph.nodes
    np.testing.assert_array_equal(
        node.attributes["value"], np.concatenate([weights, weights * 2]) @ weights.T
    )


@pytest.mark.parametrize("count", [-5, [1, 2]])
def test_a_count_is_one_number_and_no_size_is_negative(builder, count):
    with pytest.raises(ModelError, match="the rows"):
        builder.constant(np.array(count)).count("the rows")
    with pytest.raises(ShapeError, match="cannot have the shape"):
        a.full(builder, (-5,), 0, DType.F32)


def test_folding_takes_no_memory_for_repeats_or_beyond_its_limit(builder):
    repeated = a.full(builder, (1 << 18, 1 << 18), 1, DType.F32) * 3
    assert repeated.filled_with == 3 and repeated.known.strides == (0, 0)
    assert a.iota(builder, MAX_FOLDED + 1).known is None


@pytest.mark.parametrize(
    "compute",
    [
        lambda n, to: to(np.ceil, n / 2),
        lambda n, to: to(np.floor, n / 3),
        lambda n, to: to(np.ceil, (5 - n) / -3),
        lambda n, to: (n * 1.5 + 0.25) / 7,
        lambda n, to: (1 - n) / 4,
    ],
)
def test_exact_float_arithmetic_on_a_size_is_a_dim_again(builder, compute):
    n = a.cast(builder.constant(N.dim), DType.F32)
    size = a.cast(compute(n, lambda f, x: pointwise(f.__name__, x)), DType.I64).dim("size")
    checked = [
        k for k in (*range(2, 200), 1_000_003) if all(g.holds({N: k}) for g in builder.guards.recorded)
    ]
    assert len(checked) > 190
    for k in checked:
        assert evaluate(size, {N: k}) == int(compute(np.float32(k), lambda f, x: f(x)))


@pytest.mark.parametrize("compute", [lambda n: n * 0.1, lambda n: n / 3 * 3, lambda n: pointwise("sqrt", n)])
def test_float_arithmetic_that_may_round_is_left_to_run_time(builder, compute):
    with pytest.raises(NeedsDataError):
        a.cast(compute(a.cast(builder.constant(N.dim), DType.F32)), DType.I64).dim("size")


def test_integer_division_of_dims_rounds_toward_zero(builder):
    assert evaluate((builder.constant(2 - N.dim) / 2).dim("size"), {N: 7}) == -2


def test_arithmetic_that_wraps_is_left_to_run_time(builder):
    assert (builder.constant([N.dim, np.iinfo(np.int64).max]) + 1).known is None
    assert (builder.constant(N.dim, DType.U8) - 9).known is None


def test_invariant_work_leaves_a_scan_but_not_a_branch(builder):
    x, w, flag = tensor(builder, N.dim, 3), tensor(builder, 3), tensor(builder, dtype=DType.BOOL)
    (h,), _ = scan(builder, lambda s, x: ([s[0] + x[0] * -w], []), [w], [x], N.dim)
    graph = builder.finish(branch(flag, lambda: [-h], lambda: [w]))
    assert [(node.op, [len(r.nodes) for r in node.regions]) for node in graph.nodes] == [
        ("pointwise", []),
        ("scan", [2]),
        ("if", [1, 0]),
    ]


def test_operands_that_do_not_fit_are_refused_with_this_calls_sizes(builder):
    with pytest.raises(ShapeError, match=r"shapes \[7\] and \[3\] do not broadcast"):
        tensor(builder, N.dim) + tensor(builder, 3)
    with pytest.raises(ModelError, match="float32, float64"):
        tensor(builder, 3) + tensor(builder, 3, dtype=DType.F64)
    with pytest.raises(ShapeError, match="over the limit"):
        a.full(builder, (1 << 30, 1 << 30), 0, DType.F32)
