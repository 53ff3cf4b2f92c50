"""A recording and a pool run on the GPU in chunks, and a pool's states stay there."""

import numpy as np
import pytest

import recurro
from recurro.compiler.segments import lifting
from recurro.compiler.transfers import copied
from recurro.passes.chunking import Chunking
from support.graphs import parse_model
from support.running_total import PAIRS, W, compiled, frames_of


@pytest.fixture
def model(gpu, request, monkeypatch):
    monkeypatch.setitem(lifting.CHUNKINGS, "cuda", Chunking(1 << 20, most_rows=4))
    if gpu == "emulated":
        device = request.getfixturevalue("emulator")
        monkeypatch.setattr("recurro.runtime.cuda.memory.arrays.open_device", lambda index: device)
    return compiled("cuda")


def test_a_recording_of_several_chunks_carries_its_state_through_them(model):
    frames = frames_of(11, 2)
    np.testing.assert_array_equal(model.stream(PAIRS).push_many({"x": frames})["y"], np.cumsum(frames @ W, 0))


def test_a_tick_changes_the_states_of_its_streams_and_no_others(model):
    pool, frames = model.pool(12, PAIRS), frames_of(12, 1)
    ids = [pool.open() for _ in range(11)] + [pool.open({"total": np.ones((1, 1, 2), "f")})]
    for _ in range(3):
        pool.push(ids[:1:-1], {"x": frames[:1:-1]})
    want = 3 * frames @ W * (np.arange(12) > 1).reshape(12, 1, 1)
    want[-1] += 1
    np.testing.assert_array_equal([pool.state(id)["total"][0] for id in ids], want)


def test_ticks_that_are_alike_skip_the_checks_and_keep_their_streams_apart(model, monkeypatch):
    pool, frames, totals = model.pool(5, PAIRS), frames_of(3, 1), np.zeros((5, 1, 2), "f")
    ids, feeds = [pool.open() for _ in range(5)], {"x": copied(frames, 0, None)}
    with monkeypatch.context() as patch:
        for chosen in [[0, 1, 2]] * 7 + [[4, 1, 0], [0, 1, 2]]:
            totals[chosen] += frames @ W
            np.testing.assert_array_equal(pool.push(chosen, feeds)["y"].to_host(), totals[chosen])
            patch.setattr("recurro.api.streaming.pool.Frames", None)
    for wrong, message in (([0, 1], "one for each"), ([0, 1, 1], "repeated")):
        with pytest.raises(recurro.InputError, match=message):
            pool.push(wrong, feeds)
    np.testing.assert_array_equal([pool.state(id)["total"][0] for id in ids], totals)


def test_ticks_of_nearly_the_same_size_run_as_one_size(model):
    pool, frames, totals = model.pool(40, PAIRS), frames_of(40, 1), np.zeros((40, 1, 2), "f")
    ids, sizes = [pool.open() for _ in range(40)], set()
    for count in (17, 32, 21, 27, 31, 18):
        y = pool.push(ids[-count:], {"x": copied(frames[:count], 0, None)})["y"]
        totals[-count:] += frames[:count] @ W
        np.testing.assert_array_equal(y.to_host(), totals[-count:], strict=True)
        executable = model.core.runner.latest_lifted.cache.latest.compiled.executable
        sizes |= {frozenset(key[0].sizes.items()) for key in executable._graphs._recent}
    assert len(sizes) == 1
    np.testing.assert_array_equal([pool.state(id)["total"][0] for id in ids], totals)


def test_stacked_layers_take_their_own_chunks_inside_those_of_a_recording(model, monkeypatch):
    monkeypatch.setitem(lifting.CHUNKINGS, "cuda", Chunking(1 << 27, most_rows=600))
    graph = """g (float[1,1,8] x, float[1,1,8] a, float[1,1,8] b) => (float[1,1,8] an, float[1,1,8] bn) {
        first, an = GRU <hidden_size = 8> (x, W, W, "", "", a)
        second, bn = GRU <hidden_size = 8> (an, W, W, "", "", b)
    }"""
    rng = np.random.default_rng(0)
    proto = parse_model(graph, {"W": rng.uniform(-0.5, 0.5, (1, 24, 8)).astype("f")})
    frames = {"x": rng.normal(size=(610, 1, 1, 8)).astype("f")}
    got, want = (recurro.compile(proto, device=x).stream({"an": "a", "bn": "b"}) for x in ("cuda", "cpu"))
    for _ in range(3):
        got.push_many(frames)
        want.push_many(frames)
        np.testing.assert_allclose(got.state["b"], want.state["b"], atol=1e-5)
