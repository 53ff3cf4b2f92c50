"""A recording and a pool run on the GPU in chunks, and a pool's states stay there."""

import numpy as np
import pytest

from recurro.compiler import lifting
from recurro.passes.chunking import Chunking
from support.running_total import PAIRS, W, compiled, frames_of


@pytest.fixture
def model(gpu, request, monkeypatch):
    monkeypatch.setitem(lifting.CHUNKINGS, "cuda", Chunking(1 << 20, most_rows=4))
    if gpu == "emulated":
        device = request.getfixturevalue("emulator")
        monkeypatch.setattr("recurro.runtime.cuda.arrays.open_device", lambda index: device)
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
