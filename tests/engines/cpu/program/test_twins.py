"""A kernel of the same form as an earlier one takes its function, and no other kernel does."""

import numpy as np
import pytest

import recurro
from recurro.engines.cpu.program import kernels
from support.graphs import parse_model

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.normal(size=(24, 24)).astype(np.float32) / 4 for name in "uvw"}
FEEDS = {name: RANDOM.normal(size=(24, 24)).astype(np.float32) for name in "ab"}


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
    model, written, emit = parse_model(text, WEIGHTS), [], kernels.emit_contraction
    monkeypatch.setitem(kernels.EMITTERS, kernels.Contraction, lambda *x: written.append(x) or emit(*x))
    got, want = (recurro.compile(model, device=x, threads=1).run(FEEDS) for x in ("cpu", "reference"))
    assert len(written) == functions
    for name in "xy":
        np.testing.assert_allclose(got[name], want[name], atol=1e-4)
