"""A stream carries states and context from push to push."""

import json

import numpy as np
import onnx
import pytest

import recurro
from support.graphs import parse_model

# The result is a frame's weighted sum plus the state, and the state is the running total of all frames.
GRAPH = """g (float[?, 6] x, float[1, ?, 2] total) => (float[?, 2] y, float[?, ?, ?] next) {
    product = MatMul(x, w)
    next = Add(total, product)
    y = Squeeze(next, zero)
}"""
W = np.arange(12, dtype=np.float32).reshape(6, 2)
PAIRS = {"next": "total"}


def compiled(device="reference", metadata=None):
    proto = parse_model(GRAPH, {"w": W, "zero": [0]})
    onnx.helper.set_model_props(proto, metadata or {})
    return recurro.compile(proto, device=device)


def frames_of(count, batch, width=6):
    return np.random.default_rng(0).integers(-9, 9, (count, batch, width)).astype(np.float32)


def pushed(stream, frames):
    results = [stream.push({"x": frame}) for frame in frames]
    assert all(list(outputs) == ["y"] for outputs in results)
    return np.stack([outputs["y"] for outputs in results])


@pytest.mark.parametrize("batch", [1, 3])
def test_the_state_starts_at_zero_in_the_frames_batch(batch, device):
    frames = frames_of(5, batch)
    np.testing.assert_array_equal(pushed(compiled(device).stream(PAIRS), frames), np.cumsum(frames @ W, 0))


def test_context_puts_the_last_values_before_the_next_frame(device):
    frames = frames_of(5, 2, width=2)
    signal = np.concatenate([np.zeros((2, 4), "f"), *frames], -1)
    windows = np.stack([signal[:, start : start + 6] for start in range(0, 10, 2)])
    stream = compiled(device).stream(PAIRS, context={"x": 4})
    np.testing.assert_array_equal(pushed(stream, frames), np.cumsum(windows @ W, 0))


def test_a_saved_state_resumes_another_stream():
    model, frames = compiled(), frames_of(6, 2, width=4)
    first, second = (model.stream(PAIRS, context={"x": 2}) for _ in range(2))
    pushed(first, frames[:3])
    second.state = saved = first.state
    saved["total"][...] = 0
    np.testing.assert_array_equal(pushed(second, frames[3:]), pushed(first, frames[3:]))


def test_reset_goes_back_to_the_initial_state():
    start, frames = np.full((1, 2, 2), 100, "f"), frames_of(3, 2)
    stream = compiled().stream(PAIRS, initial={"total": start})
    for _ in range(2):
        np.testing.assert_array_equal(stream.state["total"], start)
        np.testing.assert_array_equal(pushed(stream, frames), np.cumsum(frames @ W, 0) + 100)
        stream.reset()


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({"x": np.zeros((2, 4))}, "expected dtype float32"),
        ({"x": np.zeros((3, 4), "f")}, r"expected shape \[2, \?\]"),
        ({"x": np.zeros((2, 5), "f")}, r"expected shape \[\?, 6\]"),
        ({"x": np.zeros((2, 4), "f"), "total": np.zeros((1, 2, 2), "f")}, "is a state"),
        ({}, "'x' is missing"),
        (None, "expected a dict"),
    ],
)
def test_a_refused_push_leaves_the_state_alone(feeds, words):
    stream = compiled().stream(PAIRS, context={"x": 2})
    pushed(stream, frames_of(2, 2, width=4))
    before = stream.state
    with pytest.raises(recurro.InputError, match=words):
        stream.push(feeds)
    np.testing.assert_equal(stream.state, before)


@pytest.mark.parametrize("metadata", [{}, {"recurro.state": json.dumps(PAIRS)}], ids=["match", "metadata"])
def test_the_pairs_need_not_be_given(metadata):
    frames = frames_of(3, 1)
    np.testing.assert_array_equal(
        pushed(compiled(metadata=metadata).stream(), frames), np.cumsum(frames @ W, 0)
    )


def test_ambiguous_pairs_are_refused_with_a_candidate():
    graph = """g (float[3] x, float[2] h, float[2] c) => (float[3] y, float[2] hn, float[2] cn) {
        y = Neg(x)
        hn = Neg(h)
        cn = Neg(c)
    }"""
    with pytest.raises(recurro.InputError, match=r"state=\{'hn': 'h', 'cn': 'c'\}"):
        recurro.compile(parse_model(graph), device="reference").stream()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"state": {"total": "next"}}, "'total' is not among the model's outputs"),
        ({"state": {"next": "total", "y": "total"}}, "one output for each input"),
        ({"state": ["next"]}, "expected a dict"),
        ({"initial": {"x": W}}, "'x' is not among the model's states"),
        ({"initial": {"total": W}}, "expected shape"),
        ({"context": {"total": 1}}, "'total' is not among"),
        ({"context": {"x": 7}}, "from 0 to 6"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(arguments, words):
    with pytest.raises(recurro.InputError, match=words):
        compiled().stream(**{"state": PAIRS} | arguments)


def test_true_shapes_settle_the_pairs_where_the_declared_ones_do_not():
    graph = """g (float[3] x, float[2] h, float[4] c) => (float[a] y, float[b] cn, float[d] hn) {
        y = Concat <axis = 0> (x, h)
        cn = Neg(c)
        hn = Cos(h)
    }"""
    stream = recurro.compile(parse_model(graph), device="reference").stream()
    results = [stream.push({"x": np.zeros(3, "f")})["y"].tolist() for _ in range(2)]
    assert results == [[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]]


def test_frames_may_change_their_length_and_layout(device):
    graph = "g (float[2, ?] x) => (float[2, ?] y) { y = Identity(x) }"
    stream = recurro.compile(parse_model(graph), device=device).stream({}, context={"x": 3})
    signal, start = np.pad(frames_of(1, 2, width=20)[0], ((0, 0), (3, 0))), 3
    for length in (2, 2, 2, 5, 5, 0, 1, 1):
        y = stream.push({"x": signal[:, start : start + length]})["y"]
        np.testing.assert_array_equal(y, signal[:, start - 3 : start + length])
        start += length
