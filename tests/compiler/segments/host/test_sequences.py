"""Sequences and optionals that exist at run time give what ONNX Runtime gives, without the fallback."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import recurro
from support.graphs import parse_model
from support.peer import onnxruntime_runner

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def entries(*lengths):
    return [np.arange(n * 2, dtype=np.float32).reshape(n, 2) + k for k, n in enumerate(lengths)]


def assert_same(got, want):
    if isinstance(want, list):
        assert isinstance(got, list) and len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif want is None:
        assert got is None
    else:
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def assert_follows_onnx_runtime(graph, calls, weights=None, device="reference"):
    """A call that ONNX Runtime refuses is an InputError."""
    proto = parse_model(graph, weights, opset=18)
    model = recurro.compile(proto, device=device, fallback=False)
    peer, answered = onnxruntime_runner(proto.SerializeToString()), 0
    for feeds in calls:
        try:
            want = peer(feeds)
        except (Fail, InvalidArgument):
            with pytest.raises(recurro.InputError):
                model.run(feeds)
        else:
            assert_same(list(model.run(feeds).values()), list(want.values()))
            answered += 1
    assert answered
    return model


@pytest.mark.parametrize(
    "graph",
    [
        "(seq(float[]) y) { x = Constant <value = float[1] {9}> () y = SequenceInsert(s, x, at) }",
        "(seq(float[]) y) { x = Constant <value = float[1] {9}> () y = SequenceInsert(s, x) }",
        "(seq(float[]) y) { y = SequenceErase(s, at) }",
        "(seq(float[]) y) { y = SequenceErase(s) }",
        "(float[] y) { y = SequenceAt(s, at) }",
        "(int64 y) { y = SequenceLength(s) }",
        "(seq(float[]) y) { y = Identity(s) }",
    ],
)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_every_position_of_a_sequence_is_right(graph, dtype):
    calls = [
        {"s": entries(*range(n)), "at": np.array(at, dtype)} for n in (3, 0, 1) for at in range(-n - 1, n + 2)
    ]
    if "Erase(s)" in graph:  # ONNX Runtime reads outside an empty sequence.
        calls = [feeds for feeds in calls if feeds["s"]]
    assert_follows_onnx_runtime(f"g (seq(float[]) s, {dtype} at) => {graph}", calls)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("result", ["seq(float[]) s", "float[] y"], ids=["on the host", "compiled"])
def test_every_form_of_split_is_right(axis, keepdims, result):
    splits = [1, 0, -1, [1, 3], [4, 0, 2], [1] * 4, [1] * 6, [7, -1], *[2, 3, 4, 9] * keepdims]
    for operands, calls in [("x, n", splits), ("x", [1])]:
        graph = f"""g (float[?, ?] x, int64[] n) => ({result}) {{
            s = SplitToSequence <axis = {axis}, keepdims = {keepdims}> ({operands})
            y = SequenceAt(s, last)
        }}"""
        assert_follows_onnx_runtime(graph, [{"x": X, "n": np.array(n)} for n in calls], {"last": -1})


@pytest.mark.parametrize(
    "attributes", ["axis = 0", "axis = -1", "axis = 2, new_axis = 1", "axis = -3, new_axis = 1"]
)
def test_a_sequence_is_joined_along_any_axis(attributes):
    graph = f"g (seq(float[]) s) => (float[] y) {{ y = ConcatFromSequence <{attributes}> (s) }}"
    assert_follows_onnx_runtime(graph, [{"s": entries(*n)} for n in ([2, 2], [1, 3, 2], [3], [])])


def test_sequences_are_made_for_the_caller():
    graph = """g (float[4, 6] x) => (seq(float[]) a, seq(float[]) b) {
        t = Tanh(x)  a = SequenceConstruct(x, t, x)  b = SequenceEmpty()
    }"""
    made = assert_follows_onnx_runtime(graph, [{"x": X}]).run({"x": X})["a"]
    assert not np.shares_memory(made[0], X)


def test_optionals_pass_in_and_out():
    graph = """g (optional(float[]) o, float[4, 6] x)
            => (float[] y, optional(float[]) full, optional(float[]) none) {
        has = OptionalHasElement(o)
        y = If(has) <then_branch = a () => (float[] p) { p = OptionalGetElement(o) },
                     else_branch = b () => (float[] q) { q = Neg(x) }>
        full = Optional(x)
        none = Optional <type = float[]> ()
    }"""
    assert_follows_onnx_runtime(graph, [{"o": o, "x": X} for o in (X + 1, None, X + 2)])


def test_a_loop_may_change_any_entry_of_a_sequence(device):
    graph = """g (float[2] x, int64 n) => (float[] y) {
        s = SequenceConstruct(x, x, x)
        last = Loop(n, "", s) <body = b (int64 i, bool go, seq(float[2]) old)
                => (bool on, seq(float[2]) new) {
            at = Mod(i, three)  h = SequenceAt(old, at)  t = Tanh(h)
            less = SequenceErase(old, at)  new = SequenceInsert(less, t, at)  on = Identity(go)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (last)
    }"""
    calls = [{"x": X[1, :2], "n": np.array(n)} for n in (5, 0, 3)]
    model = assert_follows_onnx_runtime(graph, calls, {"three": 3}, device)
    assert "host" not in {kernel.kind for kernel in model.explain().kernels}


@pytest.mark.parametrize("op", ["SequenceInsert(s, w, at)", "SequenceErase(s, at)"])
def test_a_position_from_the_data_needs_no_host_if_the_entries_have_one_shape(device, op):
    graph = f"""g (float[n, 2] x, float[2] w, float p) => (float[] y) {{
        s = SplitToSequence <keepdims = 0> (x)  at = Cast <to = 7> (p)  t = {op}
        last = SequenceInsert(t, w)  y = ConcatFromSequence <axis = 0> (last)
    }}"""
    calls = [{"x": x, "w": X[3, :2], "p": np.array(p, "f")} for x in entries(1, 3) for p in range(-4, 5)]
    assert_follows_onnx_runtime(graph, calls[:9], device=device)
    model = assert_follows_onnx_runtime(graph, calls[9:], device=device)
    assert "host" not in {kernel.kind for kernel in model.explain().kernels}


def test_a_loop_may_grow_a_sequence_at_its_front(device):
    graph = """g (float[2] x, int64 n) => (float[] y) {
        s = SequenceEmpty()
        h, last = Loop(n, "", x, s) <body = b (int64 i, bool go, float[2] h, seq(float[2]) old)
                => (bool on, float[2] t, seq(float[2]) new) {
            t = Tanh(h)  new = SequenceInsert(old, t, zero)  on = Identity(go)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (last)
    }"""
    assert_follows_onnx_runtime(
        graph, [{"x": X[1, :2], "n": np.array(n)} for n in (4, 1)], {"zero": 0}, device
    )


MAPPED = """ys, ns = SequenceMap(s, w, t) <body = b (float[] x, float[] v, float[] u)
        => (float[] y, int64 n) {
    p = Mul(x, v)  q = Add(p, w)  m = ReduceSum <keepdims = 0> (u)  y = Add(q, m)  n = Size(x)
}>"""


def test_a_body_is_mapped_over_sequences_that_are_fed(device):
    graph = (
        f"g (seq(float[]) s, float[2] w, seq(float[]) t) => (seq(float[]) ys, seq(int64) ns) {{ {MAPPED} }}"
    )
    lengths = [([3, 1, 5], [1, 1, 2]), ([], []), ([2], [4]), ([2, 2], [1])]
    calls = [{"s": entries(*s), "w": X[1, :2], "t": entries(*t)} for s, t in lengths]
    model = assert_follows_onnx_runtime(graph, calls, device=device)
    assert {node.engine for node in model.explain().nodes} <= {device, "folded"}


def test_a_map_over_sequences_of_known_shapes_needs_no_host(device):
    graph = f"""g (float[n, 2] a, float[2] w) => (float[] z) {{
        rows = SplitToSequence(a)  s = SequenceInsert(rows, a)  t = SequenceInsert(rows, w, zero)
        {MAPPED}
        z = ConcatFromSequence <axis = 0> (ys)
    }}"""
    calls = [{"a": a, "w": X[1, :2]} for a in entries(3, 20, 31, 1)]
    model = assert_follows_onnx_runtime(graph, calls, {"zero": 0}, device)
    assert "host" not in {kernel.kind for kernel in model.explain().kernels}
