"""A stream carries states and context from push to push."""

import copy
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import recurro
from support.graphs import parse_model
from support.running_total import PAIRS, W, compiled, frames_of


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


@pytest.mark.parametrize(("batch", "context"), [(1, 0), (3, 2), (2, 5)])
def test_push_many_gives_what_pushes_do_however_a_recording_is_cut(batch, context, device):
    frames, model = frames_of(330, batch, 6 - context), compiled(device)
    stream, alone = (model.stream(PAIRS, context={"x": context}) for _ in range(2))
    results = []
    for part in np.split(frames, [0, 1, 1, 4, 6, 300, 302]):
        results.append(pushed(stream, part) if len(part) == 2 else stream.push_many({"x": part})["y"])
    np.testing.assert_array_equal(np.concatenate(results), pushed(alone, frames), strict=True)
    np.testing.assert_equal(stream.state, alone.state)


def test_push_many_compiles_once_for_every_length(compilations):
    stream = compiled("cpu").stream(PAIRS)
    for count in (5, 1, 0, 2, 1000):
        assert stream.push_many({"x": frames_of(count, 1)})["y"].shape == (count, 1, 2)
    assert compilations() == 1


def test_the_memory_of_push_many_does_not_grow_with_the_recording():
    def peak(count):
        stream, frames = compiled("cpu").stream(PAIRS, context={"x": 2}), frames_of(count, 8, 4)
        stream.push_many({"x": frames[:0]})
        tracemalloc.start()
        y = stream.push_many({"x": frames})["y"]
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most - y.nbytes

    assert peak(100_000) < 2 * peak(1000)


def test_overlapping_windows_are_not_copied_whole():
    def peak(count):
        signal, stream = frames_of(1, 1, 2 * count + 4).ravel(), compiled("cpu").stream(PAIRS)
        windows = np.lib.stride_tricks.sliding_window_view(signal, 6)[::2, None]
        stream.push_many({"x": windows[:0]})
        tracemalloc.start()
        y = stream.push_many({"x": windows})["y"]
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        np.testing.assert_array_equal(y, np.cumsum(windows @ W, 0), strict=True)
        return most - y.nbytes

    assert peak(1_500_000) < 1.1 * peak(400_000)


def test_a_fault_late_in_a_strided_recording_leaves_the_state_alone():
    graph = """g (int64[1] token, float[1] total) => (float[1] y, float[1] next) {
        y = Gather(table, token)
        next = Add(total, y)
    }"""
    stream = recurro.compile(parse_model(graph, {"table": np.float32([1, 2])})).stream(PAIRS)
    tokens = np.zeros((1_000_000, 2), np.int64)
    tokens[-1] = 2
    with pytest.raises(recurro.InputError, match="indices"):
        stream.push_many({"token": tokens[:, :1]})
    assert not stream.state["total"].any()


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_stream_goes_its_own_way(fork):
    frames, model = frames_of(8, 2, 4), compiled()
    stream, alone = (model.stream(PAIRS, context={"x": 2}) for _ in range(2))
    stream.push_many({"x": frames[:2]})
    pushed(stream, frames[2:4])
    for each in (fork(stream), stream):
        alone.reset()
        np.testing.assert_array_equal(pushed(each, frames[4:]), pushed(alone, frames)[4:])


def test_fixed_inputs_serve_every_frame_and_may_choose_the_code(device):
    graph = """g (float[2] x, float[2] gain, bool adds, float[2] total) => (float[2] y, float[2] next) {
        scaled = Mul(x, gain)
        next = If (adds) <
            then_branch = a () => (float[2] sum) { sum = Add(total, scaled) },
            else_branch = b () => (float[2] difference) { difference = Sub(total, scaled) }
        >
        y = Identity(total)
    }"""
    stream, frames = recurro.compile(parse_model(graph), device=device).stream(PAIRS), np.ones((3, 2), "f")
    results = [
        stream.push_many({"x": frames}, {"gain": np.float32([gain, 0]), "adds": np.array(adds)})["y"]
        for gain, adds in ((2, True), (1, False))
    ]
    choices = {"x": frames, "adds": np.array([True, False, True])}
    results.append(stream.push_many(choices, {"gain": np.float32([5, 0])})["y"])
    assert np.concatenate(results)[:, 0].tolist() == [0, 2, 4, 6, 5, 4, 3, 8, 3]


def test_push_many_takes_frames_that_change_their_width(device):
    graph = "g (float[2, ?] x) => (float[2, ?] y) { y = Identity(x) }"
    stream = recurro.compile(parse_model(graph), device=device).stream({}, context={"x": 3})
    signal, start = np.pad(frames_of(1, 2, width=60)[0], ((0, 0), (3, 0))), 3
    for width in (2, 5, 4, 1, 2):
        starts = range(start, start := start + 4 * width, width)
        y = stream.push_many({"x": np.stack([signal[:, n : n + width] for n in starts])})["y"]
        np.testing.assert_array_equal(y, [signal[:, n - 3 : n + width] for n in starts])


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        ({"x": np.zeros((2, 4), "f")}, r"expected shape \[frames, \?, 4\], got \[2, 4\]"),
        ({"x": np.zeros((5, 3, 4), "f")}, r"expected shape \[2, \?\]"),
        ({"x": np.float32(1)}, "a leading axis"),
        ({"x": [np.zeros((2, 4), "f")]}, "expected a NumPy or DLPack array"),
        ({"total": np.zeros((5, 1, 2, 2), "f")}, "is a state"),
        ([], "expected a dict"),
    ],
)
def test_a_refused_recording_leaves_the_state_alone(frames, words):
    stream = compiled().stream(PAIRS, context={"x": 2})
    stream.push_many({"x": frames_of(2, 2, width=4)})
    before = stream.state
    with pytest.raises(recurro.InputError, match=words):
        stream.push_many(frames)
    np.testing.assert_equal(stream.state, before)


def test_a_state_that_grows_takes_its_frames_one_at_a_time_with_a_warning():
    graph = """g (float[1] x, float[?] past) => (float[1] y, float[?] all) {
        all = Concat <axis = 0> (past, x)
        y = ReduceSum(all)
    }"""
    stream = recurro.compile(parse_model(graph)).stream({"all": "past"}, initial={"past": np.zeros(0, "f")})
    with pytest.warns(UserWarning, match="one at a time.*'all' has shape"):
        assert stream.push_many({"x": np.ones((4, 1), "f")})["y"].ravel().tolist() == [1, 2, 3, 4]


def test_outputs_whose_size_depends_on_the_frame_cannot_be_stacked():
    graph = """g (float[2] x, float[2] total) => (int64[1, ?] y, float[2] next) {
        next = Add(total, x)
        y = NonZero(next)
    }"""
    stream = recurro.compile(parse_model(graph)).stream(PAIRS)
    with pytest.raises(recurro.InputError, match=r"'y' has shape \[1, 1\], and then \[1, 2\]"):
        stream.push_many({"x": np.eye(2, dtype="f")})
    assert not stream.state["total"].any()
