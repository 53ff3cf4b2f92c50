"""RECURRO_DEBUG and RECURRO_VERIFY see every pass, whichever interface compiles."""

import re
from dataclasses import replace

import numpy as np
import pytest

import recurro
from recurro.compiler import pipeline
from support.graphs import parse_model

GRAPH_PASSES = ["simplify", "dead-code", "combine", "convolved"]
CPU_REWRITES = [
    "state-blocks",
    "unstack",
    "convert-in-steps",
    "interleave",
    "split-k",
    "panel-order",
    "uncrowd",
    "wide-weights",
    "update-in-place",
    "prefetch",
]
CPU_PASSES = ["lower", "fuse", *CPU_REWRITES, "cpu"]
STEP = "g (float[4] x, float[4] h) => (float[4] y, float[4] next) { next = Add(x, h) y = Softmax(next) }"
ONES = np.ones(4, np.float32)


@pytest.fixture
def passes(monkeypatch, capsys):
    monkeypatch.setenv("RECURRO_DEBUG", "1")
    return lambda: re.findall(r"(?m)^recurro: ([\w-]+): ", capsys.readouterr().err)


def test_a_model_and_its_frames_go_through_the_same_passes(passes):
    model = recurro.compile(parse_model(STEP))
    model.run({"x": ONES, "h": ONES})
    assert passes() == ["specialise", *GRAPH_PASSES, *CPU_PASSES]
    model.stream({"next": "h"}).push_many({"x": np.ones((9, 4), np.float32)})
    assert passes() == ["specialise", *GRAPH_PASSES, "hoist", *CPU_PASSES]


def test_a_layer_is_differentiated_on_the_same_way(passes):
    recurro.RNN("rnn", 3, 7, threads=1, activation="relu", bias=False).explain(4, 2)
    last = ["differentiate", *GRAPH_PASSES, *CPU_PASSES]
    assert passes()[-len(last) :] == last


def test_a_lowering_that_loses_a_step_is_caught(monkeypatch):
    fuse = pipeline.fuse
    monkeypatch.setattr(pipeline, "fuse", lambda x: replace(x, steps=fuse(x).steps[-1:]))
    with pytest.raises(AssertionError, match="reads scratch that nothing has written"):
        recurro.compile(parse_model(STEP)).run({"x": ONES, "h": ONES})
