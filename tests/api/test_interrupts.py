"""Wherever Ctrl-C comes, the call has changed nothing, and the stream or the pool goes on."""

import copy
import gc
import signal
from types import SimpleNamespace

import numpy as np
import pytest

from support.counters import CONTEXT, PAIRS, SPLIT, compiled, frames_after, output_after, state_after
from support.interrupting import at_every_place, in_another_thread

pytestmark = [pytest.mark.plain_compiling, pytest.mark.filterwarnings("ignore:the frames run one at a time")]


@pytest.fixture(autouse=True)
def no_collections():
    """They would run other tests' finalizers under the tracer."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def models():
    return {"whole": compiled(), "split": compiled(placement=SPLIT)}


def set_state(stream):
    stream.state = state_after(7)


STREAM_CALLS = {
    "push": lambda stream, x: stream.push({"x": x[0]}),
    "push_many": lambda stream, x: stream.push_many({"x": x}),
    "push_many in pieces": lambda stream, x: stream.push_many({"x": x.astype(">f4")}),
    "reset": lambda stream, x: stream.reset(),
    "get the state": lambda stream, x: stream.state,
    "set the state": lambda stream, x: set_state(stream),
    "copy": lambda stream, x: copy.copy(stream),
}


@pytest.mark.parametrize("before", [0, 2], ids=["new", "running"])
@pytest.mark.parametrize(
    ("kind", "call"), [*(("whole", call) for call in STREAM_CALLS), ("split", "push_many")]
)
@pytest.mark.sampled
def test_an_interrupted_stream_is_as_it_was(models, kind, call, before, monkeypatch):
    monkeypatch.setattr("recurro.api.streaming.frames._PIECE_BYTES", 4)
    held, frames = SimpleNamespace(), frames_after(before, 2)

    def prepare():
        held.stream = stream = models[kind].stream(PAIRS, context=CONTEXT)
        for x in frames_after(0, before):
            stream.push({"x": x})
        return lambda: STREAM_CALLS[call](stream, frames)

    prepare()()
    for place in at_every_place(prepare, step=7 if kind == "split" or "pieces" in call else 1):
        np.testing.assert_equal(held.stream.state, state_after(before), place)
        np.testing.assert_equal(held.stream.push({"x": frames[0]})["y"], output_after(before + 1), place)


POOL_CALLS = {
    "push": lambda pool, ids, x: pool.push(ids, {"x": x}),
    "open": lambda pool, ids, x: pool.open(),
    "open with a state": lambda pool, ids, x: pool.open(state_after(5)),
    "close": lambda pool, ids, x: pool.close(ids),
    "reset": lambda pool, ids, x: pool.reset(ids),
    "state": lambda pool, ids, x: pool.state(ids[0]),
}


@pytest.mark.parametrize("before", [0, 1], ids=["new", "running"])
@pytest.mark.parametrize(("kind", "call"), [*(("whole", call) for call in POOL_CALLS), ("split", "push")])
@pytest.mark.sampled
def test_an_interrupted_pool_is_as_it_was_and_serves_other_threads(models, kind, call, before):
    held, frames = SimpleNamespace(), frames_after(before, 1).repeat(2, 0)

    def prepare():
        held.pool = pool = models[kind].pool(4, PAIRS, context=CONTEXT)
        pool.close([pool.open(), pool.open()])
        held.ids = ids = [pool.open(), pool.open()]
        for x in frames_after(0, before):
            pool.push(ids, {"x": np.stack([x, x])})
        return lambda: POOL_CALLS[call](pool, ids, frames)

    def go_on():
        pool, ids = held.pool, held.ids
        count, states = len(pool), [pool.state(id) for id in ids]
        fresh = [pool.open(), pool.open()]
        outputs = pool.push([*ids, *fresh], {"x": np.concatenate([frames, frames_after(0, 1).repeat(2, 0)])})
        pool.close([*ids, *fresh])
        return count, states, outputs["y"], len(pool)

    prepare()()
    want = (2, [state_after(before)] * 2, [output_after(before + 1)] * 2 + [output_after(1)] * 2, 0)
    for place in at_every_place(prepare, step=17 if kind == "split" else 1):
        np.testing.assert_equal(in_another_thread(go_on), want, place)


def test_a_signal_s_handler_reads_the_streams_of_the_push_that_it_interrupts(models, monkeypatch):
    pool, seen = models["whole"].pool(1, PAIRS, context=CONTEXT), []
    pool.push([id := pool.open()], {"x": frames_after(0, 1)})
    run = pool._short_way._try_run
    monkeypatch.setattr(
        pool._short_way, "_try_run", lambda feeds: (run(feeds), signal.raise_signal(signal.SIGUSR1))[0]
    )
    usual = signal.signal(signal.SIGUSR1, lambda *_: seen.append(pool.state(id)))
    try:
        pool.push([id], {"x": frames_after(1, 1)})
    finally:
        signal.signal(signal.SIGUSR1, usual)
    np.testing.assert_equal([*seen, pool.state(id)], [state_after(1), state_after(2)])
