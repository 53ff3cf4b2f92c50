"""Reductions are right along any axes, symbolic or empty."""

from fractions import Fraction

import numpy as np
import pytest

from support.nodes import Case, cases, exactly, fed, integers

OPS = ["Sum", "Prod", "Min", "Max", "Mean", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


@cases(
    *(Case(f"Reduce{op}", fed("n", 3, "t"), [0, -1], keepdims=n % 2) for n, op in enumerate(OPS)),
    *(Case(f"Reduce{op}", integers(1, 9, "t", 3, dtype="int32"), [0]) for op in ("Mean", "L2", "Max")),
    *(Case(f"Reduce{op}", fed("n", 0), [1]) for op in ("Sum", "Prod", "Max", "LogSumExp")),
    Case("ReduceSum", fed("n", "t"), keepdims=0),
    Case("ReduceMean", fed("n", "t", 2), axes=[1], opset=11),
    Case("ReduceSumSquare", fed("t"), noop_with_empty_axes=1, oracle=np.square),
    Case("ArgMax", integers(0, 3, "n", "t", dtype="float32"), axis=1, select_last_index=1, keepdims=0),
    Case("ArgMin", integers(0, 3, "t", 5, dtype="int32")),
)
def test_a_reduction_agrees_with_its_oracle(case, device):
    case.check(device)


def test_log_sum_exp_neither_overflows_nor_loses_a_small_term(device):
    rows = [[1000, 1000], [0, -30], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]]
    got = Case("ReduceLogSumExp", exactly(rows), [1], keepdims=0).run(device)["y0"]
    np.testing.assert_allclose(got, [1000 + np.log(2), np.exp(-30), -np.inf, np.inf, np.nan], 1e-6)


def test_a_mean_of_halves_is_summed_in_float32(device):
    assert Case("ReduceMean", exactly([1000] * 100, "float16")).run(device)["y0"].tolist() == [1000]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_a_mean_of_integers_is_exact_where_their_sum_overflows(dtype, device):
    limits = np.iinfo(dtype)
    rows = np.random.default_rng(0).integers(limits.min, limits.max, (40, 7), dtype, endpoint=True)
    rows[0], rows[1] = limits.max, limits.min
    if limits.min:
        rows[2], rows[3] = [7, -1, 0, 0, 0, 0, 0], [-14, 1, 0, 0, 0, 0, 0]
    got = Case("ReduceMean", exactly(rows, dtype), [1], keepdims=0).run(device)["y0"]
    assert got.tolist() == [int(Fraction(sum(row), 7)) for row in rows.tolist()]
