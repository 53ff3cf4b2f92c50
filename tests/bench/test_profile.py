"""A profile times the same program that a call runs."""

import numpy as np
import pytest

import recurro
from recurro.bench.profile import profile
from support.graphs import parse_model


@pytest.mark.parametrize("threads", [1, 2])
def test_kernels_in_a_loop_whose_chunks_threads_share_are_timed(threads):
    text = "g (float[1, 64, 128, 128] x) => (float[] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
    weights = np.random.default_rng(0).normal(size=(64, 64, 3, 3)).astype(np.float32)
    model = recurro.compile(parse_model(text, {"w": weights}), threads=threads)
    timed = profile(model, {"x": np.ones((1, 64, 128, 128), np.float32)}, rounds=1).kernels
    kinds = [x.kernel.kind for x in timed]
    product = timed[kinds.index("contraction", kinds.index("chunks"))]
    assert product.seconds > 0 and product.floor.seconds > 0
