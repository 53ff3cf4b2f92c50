"""A kernel of the same form as an earlier one takes its function, and no other kernel does."""

import numpy as np
import pytest

import recurro
from recurro.engines.cpu.program import kernels
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.scalar import Choose, Load, Number, new_axis
from support.graphs import parse_model
from support.programs import Sketch, call, run

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.normal(size=(24, 24)).astype(np.float32) / 4 for name in "uvw"}
FEEDS = {name: RANDOM.normal(size=(24, 24)).astype(np.float32) for name in "ab"}


def contractions_written(model, monkeypatch):
    """It also checks the model's results."""
    written, emit = [], kernels.emit_contraction
    monkeypatch.setitem(kernels.EMITTERS, kernels.Contraction, lambda *x: written.append(x) or emit(*x))
    got, want = (recurro.compile(model, device=x, threads=1).run(FEEDS) for x in ("cpu", "reference"))
    for name in "xy":
        np.testing.assert_allclose(got[name], want[name], atol=1e-4)
    return len(written)


@pytest.mark.parametrize(
    ("nodes", "functions"),
    [
        ("x = MatMul(a, u) y = MatMul(b, v)", 1),
        ("x = MatMul(a, b) y = MatMul(b, a)", 1),
        ("x = MatMul(a, u) y = MatMul(b, a)", 2),
        ("x = MatMul(a, b) y = MatMul(a, a)", 2),
        ("x = Gemm(a, u) y = Gemm<transB=1>(b, v)", 2),
        ("s = Gemm(a, u) t = Gemm(b, v) x = Elu<alpha=2.0>(s) y = Elu<alpha=3.0>(t)", 2),
        ("x = Gemm(a, u, w) y = Gemm(b, v, u)", 1),
    ],
)
def test_only_kernels_of_one_form_are_written_once(monkeypatch, nodes, functions):
    text = f"g (float[24, 24] a, float[24, 24] b) => (float[24, 24] x, float[24, 24] y) {{ {nodes} }}"
    assert contractions_written(parse_model(text, WEIGHTS), monkeypatch) == functions


@pytest.mark.parametrize(
    ("nodes", "functions"),
    [("x = MatMul(top, u) y = MatMul(bottom, v)", 1), ("x = MatMul(left, top) y = MatMul(left, bottom)", 2)],
    ids=["operands", "weights"],
)
def test_a_product_serves_another_slice_of_its_operand_but_not_of_its_weights(monkeypatch, nodes, functions):
    slices = "top, bottom = Split<axis=0>(a, halves)  left, right = Split<axis=1>(b, halves)"
    text = f"g (float[24, 24] a, float[24, 24] b) => (float[] x, float[] y) {{ {slices} {nodes} }}"
    assert contractions_written(parse_model(text, WEIGHTS | {"halves": [12, 12]}), monkeypatch) == functions


@pytest.mark.parametrize(
    ("starts", "functions"), [((8, 8), 1), ((8, 16), 2), ((0, 8), 1), ((8, 0), 2), ((8, 0, 32, 8), 2)]
)
def test_a_map_that_reads_past_its_slice_serves_no_other(starts, functions, monkeypatch):
    """Where the padding lies within the buffer, it is loaded without a mask."""
    sketch, axis, written = Sketch(), new_axis("i", 18), []
    monkeypatch.setitem(kernels.EMITTERS, Map, lambda *x: written.append(x) or kernels.emit_map(*x))
    x, y, i = sketch.input(48), sketch.output(len(starts), 18), axis.dim

    def padded(row, start):
        value = Choose((i - 1, 16 - i), call("neg", Load(x, start + i - 1)), Number(7.0, DType.F32))
        return Map((axis,), (Store(y, 18 * row + i, value),))

    data = np.arange(48, dtype=np.float32)
    (got,) = run(sketch.compile(*(padded(*pair) for pair in enumerate(starts))), data)
    np.testing.assert_array_equal(got, [[7, *-data[start : start + 16], 7] for start in starts])
    assert len(written) == functions
