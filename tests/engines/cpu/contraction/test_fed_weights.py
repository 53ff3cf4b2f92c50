"""Weights that arrive at run time give exact products in each way of reading them: where they lie, packed a
panel at a time, or packed beforehand."""

import re

import numpy as np
import pytest

import recurro
from support.graphs import parse_model


def signs(seed, *shape):
    """Their products and sums are exact in every dtype."""
    return np.sign(np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


def fed_product(dtype, rows, depth, units, along_depth, threads):
    g = recurro.Graph(io_dtype=dtype, compute_dtype=dtype)
    w = g.tensor(2, (units, depth) if along_depth else (depth, units), name="w")
    g.output(
        g.matmul(g.tensor(1, (rows, depth), name="x"), g.transpose(w) if along_depth else w), 3, name="y"
    )
    return recurro.compile(g, threads=threads)


def check(model, dtype, rows, depth, units, along_depth):
    """An infinity shows a term that is met again with a weight of zero, and a second call stale panels."""
    for seed in (0, 2):
        x, w = signs(seed, rows, depth), signs(seed + 1, depth, units)
        x[0, -2] = np.inf
        y = model.run({"x": x.astype(dtype), "w": np.ascontiguousarray(w.T if along_depth else w, dtype)})[
            "y"
        ]
        np.testing.assert_array_equal(y.astype(np.float32), x @ w)


@pytest.mark.parametrize("along_depth", [False, True])
@pytest.mark.parametrize(
    ("dtype", "depth", "threads"),
    [("float32", 203, 2), ("bfloat16", 255, 1), ("bfloat16", 250, 2), ("float64", 77, 1)],
)
def test_large_weights_are_packed_a_panel_at_a_time(dtype, depth, threads, along_depth, small_l2, set_costs):
    set_costs(has_quick_bfloat16=True)
    model = fed_product(dtype, 70, depth, 333, along_depth, threads)
    check(model, dtype, 70, depth, 333, along_depth)
    assert "packed a panel at a time" in str(model.explain())


@pytest.mark.parametrize("along_depth", [False, True])
@pytest.mark.parametrize(("dtype", "depth"), [("float16", 50), ("bfloat16", 33), ("float32", 16)])
def test_weights_for_many_rows_are_packed_beforehand(dtype, depth, along_depth):
    model = fed_product(dtype, 700, depth, 37, along_depth, 2)
    check(model, dtype, 700, depth, 37, along_depth)
    assert not re.search("where they lie|a panel at a time", str(model.explain()))


@pytest.mark.parametrize("threads", [1, 2])
def test_few_rows_take_the_lines_of_far_weights_in_turn(threads, small_l2):
    model = fed_product("float32", "M", 203, 700, False, threads)
    for rows in (3, 1, 9, 900):
        check(model, "float32", rows, 203, 700, False)


MATRIX = "bfloat16[48, 48]"
TWINS = "x = Gemm<transB=1>(a, b)  y = Gemm<transB=1>(a, c)"
CHANGING = f"""x = Neg(a)
y = Loop(three, , b) <body = f (int64 t, bool on, {MATRIX} h) => (bool on, {MATRIX} next) {{
    g = Gemm<transB=1>(a, h)  next = Add(g, c)
}}>"""


@pytest.mark.parametrize("nodes", [TWINS, CHANGING], ids=["a twin's own", "those that a loop changes"])
def test_a_product_packs_the_right_buffer_at_the_right_time(nodes):
    text = f"g ({MATRIX} a, {MATRIX} b, {MATRIX} c) => (bfloat16[] x, bfloat16[] y) {{ {nodes} }}"
    model, random = parse_model(text, {"three": 3}), np.random.default_rng(0)
    feeds = {name: (random.normal(size=(48, 48)) / 7).astype("bfloat16") for name in "abc"}
    got, want = (recurro.compile(model, device=x, threads=1).run(feeds) for x in ("cpu", "reference"))
    for name in "xy":
        np.testing.assert_allclose(got[name].astype(np.float32), want[name].astype(np.float32), atol=0.02)
