"""A model keeps the scratch memory of steady calls, and gives back that of one huge call."""

import time

import numpy as np

import recurro
from recurro.runtime import abi
from support.graphs import parse_model

TEXT = "g (float[N, 1] x) => (float[N, 8] y) { wide = MatMul(x, a) t = Tanh(wide) y = MatMul(t, b) }"
SMALL, HUGE = ({"x": np.ones((rows, 1), np.float32)} for rows in (100, 2 * abi.HUGE_ARENA // 1024))


def model_and_loader():
    weights = {"a": np.linspace(0, 1, 256, dtype="f")[None], "b": np.eye(256, 8, dtype="f")}
    model = recurro.compile(parse_model(TEXT, weights), threads=1, shapes={"x": ("N", 1)})
    return model, model.core.store.engines._loader


def test_the_arena_of_one_huge_call_is_freed_and_a_small_one_is_kept():
    model, loader = model_and_loader()
    model.run(HUGE)
    assert not loader._arenas
    model.run(SMALL)
    (arena,) = loader._arenas
    model.run(SMALL)
    assert loader._arenas[0] is arena and len(arena) < 1 << 20


def test_steady_huge_calls_keep_their_arena_until_only_small_ones_come():
    model, loader = model_and_loader()
    model.prepare(HUGE)

    def run(feeds, seconds_since_huge):
        loader._huge_needed_at.value = stamp = int(time.time()) - seconds_since_huge
        model.run(feeds)
        return list(map(len, loader._arenas)), loader._huge_needed_at.value != stamp

    lately, long_ago = -1000, 1000
    (size,), is_noted = run(HUGE, lately)
    assert size > abi.HUGE_ARENA and is_noted
    assert run(SMALL, lately) == ([size], False)
    assert run(SMALL, long_ago) == ([], False)
