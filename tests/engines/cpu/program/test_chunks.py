"""Threads that take whole chunks of a pool's streams give what one thread does, faults included."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recurro
from support.graphs import parse_model

GRAPH = """g (int64[1] token, float[64] gain, float[1,64] h) => (float[1,64] y, float[1,64] next) {
    embedded = Gather(E, token)
    scale = Softmax(gain)
    sum = Add(embedded, h)
    wide = MatMul(sum, U)
    hidden = Tanh(wide)
    next = MatMul(hidden, V)
    y = Mul(next, scale)
}"""
RNG = np.random.default_rng(0)
E, U, V = (RNG.normal(0, 0.1, shape).astype("f") for shape in ((50, 64), (64, 512), (512, 64)))
STREAMS, GAIN = 1000, {"gain": np.zeros(64, "f")}


@pytest.fixture(scope="module", params=[2, 5])
def model(request):
    return recurro.compile(parse_model(GRAPH, {"E": E, "U": U, "V": V}), threads=request.param)


def pushed(model, counts):
    pool, rng = model.pool(STREAMS, {"next": "h"}), np.random.default_rng(1)
    ids, states, outputs = np.array([pool.open() for _ in range(STREAMS)]), np.zeros((STREAMS, 1, 64)), []
    for count in counts:
        chosen, tokens = rng.permutation(STREAMS)[:count], rng.integers(50, size=(count, 1))
        outputs.append(pool.push(ids[chosen], {"token": tokens}, GAIN)["y"])
        states[chosen] = np.tanh((E[tokens] + states[chosen]) @ U) @ V
        np.testing.assert_allclose(64 * outputs[-1], states[chosen], atol=1e-5)
    return np.concatenate(outputs)


def test_any_number_of_streams_and_callers_gives_the_same_bits(model):
    counts = [1000, 1, 24, 25, 49, 97, 385, 999]
    want = pushed(model, counts)
    assert "@chunks" in model.core.runner.latest_lifted.cache.latest.compiled.code
    with ThreadPoolExecutor(3) as callers:
        for got in callers.map(pushed, [model] * 6, [counts] * 6):
            np.testing.assert_array_equal(got, want)


def test_a_fault_in_any_threads_chunk_is_raised_and_leaves_every_state(model):
    pool = model.pool(STREAMS, {"next": "h"})
    ids, tokens = [pool.open() for _ in range(STREAMS)], np.zeros((STREAMS, 1), np.int64)
    for place in range(0, STREAMS, 37):
        faulty = tokens.copy()
        faulty[place] = 77 + place
        with pytest.raises(recurro.InputError, match=rf"\b{77 + place}\b"):
            pool.push(ids, {"token": faulty}, GAIN)
    want = np.broadcast_to(np.tanh(E[0] @ U) @ V / 64, (STREAMS, 1, 64))
    np.testing.assert_allclose(pool.push(ids, {"token": tokens}, GAIN)["y"], want, atol=1e-7)
