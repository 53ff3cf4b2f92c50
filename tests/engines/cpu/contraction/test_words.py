"""Pairs of bfloat16 weights that are packed as words come from the right buffer, at the right time."""

import ml_dtypes
import numpy as np
import pytest

import recurro
from support.graphs import parse_model

MATRIX = "bfloat16[48, 48]"
TWINS = "x = Gemm<transB=1>(a, b)  z = Gemm<transB=1>(a, c)  y = Concat<axis=0>(x, z)"
CHANGING = f"""y = Loop(three, , b) <body = f (int64 t, bool on, {MATRIX} h) => (bool on, {MATRIX} next) {{
    g = Gemm<transB=1>(a, h)  next = Add(g, c)
}}>"""


@pytest.mark.parametrize("nodes", [TWINS, CHANGING], ids=["a twin's own", "those that a loop changes"])
def test_a_product_packs_its_weights(nodes):
    text = f"g ({MATRIX} a, {MATRIX} b, {MATRIX} c) => (bfloat16[] y) {{ {nodes} }}"
    model, random = parse_model(text, {"three": 3}), np.random.default_rng(0)
    feeds = {name: (random.normal(size=(48, 48)) / 7).astype(ml_dtypes.bfloat16) for name in "abc"}
    got, want = (recurro.compile(model, device=x, threads=1).run(feeds)["y"] for x in ("cpu", "reference"))
    np.testing.assert_allclose(got.astype(np.float32), want.astype(np.float32), atol=0.02)
