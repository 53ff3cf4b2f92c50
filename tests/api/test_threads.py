"""Threads share a model, a pool, a graph's plan and a layer. `make installs` runs this without a GIL too."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recurro
from support import counters
from support.graphs import parse_model

pytestmark = pytest.mark.plain_compiling

THREADS = 4
HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
ROUNDS = 100 if HAS_GIL else 20_000


def together(work):
    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(lambda n: (start.wait(), work(n))[1], range(THREADS)))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.skipif(HAS_GIL, reason="needs free-threaded Python")
def test_nothing_that_a_model_imports_turns_the_gil_on():
    counters.compiled().stream(counters.PAIRS).push({"x": np.ones(3, "f")})
    assert not sys._is_gil_enabled()


def test_each_call_has_its_own_scratch_while_variants_are_compiled():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 16, 16), np.float32) / 4
    graph = "g (float[N, 16] x) => (float[N, 16] y) { t = MatMul(x, a) u = Softmax(t) y = MatMul(u, b) }"
    model = recurro.compile(parse_model(graph, {"a": a, "b": b}), threads=2)
    feeds = [{"x": rng.standard_normal((1 + 7 * n, 16), np.float32)} for n in range(THREADS)]

    def work(n):
        np.testing.assert_allclose(model.run(feeds[n])["y"], softmax(feeds[n]["x"] @ a) @ b, atol=1e-5)
        return len({model.run(feeds[n])["y"].tobytes() for _ in range(ROUNDS)})

    assert together(work) == [1] * THREADS


def test_calls_leave_the_counts_of_references_as_they_were():
    model, x = counters.compiled(), np.ones(3, "f")
    state, name = np.zeros(1, "f"), "y"
    calls = [{"x": x, "a": state, "b": state}, {"x": x, "a": state, "c": state}]

    def work(n):
        for _ in range(ROUNDS):
            assert (model.core.short_way(calls[n % 2]) is None) == n % 2

    model.run(calls[0])
    before = [sys.getrefcount(each) for each in (x, state, name)]
    together(work)
    assert [sys.getrefcount(each) for each in (x, state, name)] == before


def test_streams_of_one_pool_are_opened_pushed_and_closed_at_once():
    model = counters.compiled()
    pool, ticks = model.pool(2 * THREADS + 1, {"next_a": "a", "next_b": "b"}), ROUNDS // 20
    shared, ones = pool.open(), {"x": np.ones((3, 3), "f")}

    def work(_):
        ids = []
        for _ in range(ticks):
            ids += (own := [pool.open(), pool.open()])
            assert pool.push([*own, shared], ones)["y"][:2].tolist() == [[6], [6]]
            pool.close(own)
        return ids

    ids = [id for own in together(work) for id in own]
    assert (len(set(ids)), len(pool)) == (2 * THREADS * ticks, 1)
    assert pool.state(shared)["a"] == 3 * THREADS * ticks


def test_a_graph_s_plan_and_a_layer_are_shared():
    graph, rnn, rng = recurro.Graph(), recurro.RNN("gru", 4, 8), np.random.default_rng(0)
    graph.output(graph.softmax(graph.tensor(uid=1, dims=("N", 4))), uid=2)
    plan = graph.build(device="cpu")
    packed = rnn.pack({w.name: rng.uniform(-1, 1, w.shape).astype("f") for w in rnn.weight_specs})
    inputs = [rng.standard_normal((2 + n, 1, 4), np.float32) for n in range(THREADS)]

    def work(n):
        x, seen = inputs[n], set()
        for _ in range(ROUNDS // 20):
            plan.execute({1: x[:, 0], 2: (y := np.empty_like(x[:, 0]))})
            np.testing.assert_allclose(y, softmax(x[:, 0]), atol=1e-6)
            seen.add(rnn.forward(packed, x)[0].tobytes())
        return seen

    assert together(work) == [{rnn.forward(packed, x)[0].tobytes()} for x in inputs]
