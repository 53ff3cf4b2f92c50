"""Streams and pools form no reference cycle, so a dropped model is freed without the garbage collector."""

import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest

import recurro
from support.counters import CONTEXT, PAIRS, compiled, frames_after
from support.graphs import parse_model

#: Its state has an open dim that no feed names. The first guess at it, 1, is wrong.
OPEN_STATE = """g (float[B, 2] x, float[N, 2] h) => (float[B, 2] y, float[N, 2] hn) {
    hn = Add(x, h)
    y = Neg(hn)
}"""


def tick(model, pairs, frames, **options):
    pool = model.pool(len(frames), pairs, **options)
    pool.push([pool.open() for _ in frames], {"x": frames})


USES = {
    "push": lambda model, pairs, x, **options: model.stream(pairs, **options).push({"x": x[0]}),
    "push_many": lambda model, pairs, x, **options: model.stream(pairs, **options).push_many({"x": x}),
    "pool": tick,
}


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    yield
    gc.enable()


def is_freed_after(make, use):
    model = make()
    use(model)
    core = weakref.ref(model.core)
    del model
    return core() is None


@pytest.mark.parametrize("use", USES)
def test_a_used_model_is_freed_when_it_is_dropped(use):
    assert is_freed_after(
        compiled, lambda model: USES[use](model, PAIRS, frames_after(0, 2), context=CONTEXT)
    )


@pytest.mark.parametrize("use", USES)
def test_a_wrong_guess_at_a_state_s_shape_keeps_no_model(use):
    frames = np.ones((2, 3, 2), "f")
    assert is_freed_after(
        lambda: recurro.compile(parse_model(OPEN_STATE)), lambda model: USES[use](model, {"hn": "h"}, frames)
    )


@pytest.mark.parametrize("use", USES)
def test_a_refused_frame_keeps_no_model(use):
    def refused(model):
        with suppress(recurro.InputError):
            USES[use](model, {"hn": "h"}, np.ones((2, 3, 5), "f"))
            pytest.fail("the frame was taken")

    assert is_freed_after(lambda: recurro.compile(parse_model(OPEN_STATE)), refused)
