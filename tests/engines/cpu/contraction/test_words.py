"""Pairs of bfloat16 weights that are packed as words come from the right buffer, at the right time."""

import ml_dtypes
import numpy as np
import pytest

import recurro
from support.graphs import parse_model

MATRIX = "bfloat16[48, 48]"
TWINS = "x = Gemm<transB=1>(a, b)  y = Gemm<transB=1>(a, c)"
CHANGING = f"""x = Neg(a)
y = Loop(three, , b) <body = f (int64 t, bool on, {MATRIX} h) => (bool on, {MATRIX} next) {{
    g = Gemm<transB=1>(a, h)  next = Add(g, c)
}}>"""


@pytest.mark.parametrize("nodes", [TWINS, CHANGING], ids=["a twin's own", "those that a loop changes"])
def test_a_product_packs_its_weights(nodes):
    text = f"g ({MATRIX} a, {MATRIX} b, {MATRIX} c) => (bfloat16[] x, bfloat16[] y) {{ {nodes} }}"
    model, random = parse_model(text, {"three": 3}), np.random.default_rng(0)
    feeds = {name: (random.normal(size=(48, 48)) / 7).astype(ml_dtypes.bfloat16) for name in "abc"}
    got, want = (recurro.compile(model, device=x, threads=1).run(feeds) for x in ("cpu", "reference"))
    for name in "xy":
        np.testing.assert_allclose(got[name].astype(np.float32), want[name].astype(np.float32), atol=0.02)
