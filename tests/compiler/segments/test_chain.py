"""A model that cannot be compiled whole is cut into segments, and gives the same answers."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match, kernel_kinds
from support.graphs import parse_model
from support.peer import onnxruntime_runner

pytestmark = pytest.mark.filterwarnings("ignore:no engine takes")

SELECT = """g (float[N] x) => (float[?] y, int64[1, ?] at) {
    positive = Relu(x)
    at = NonZero(positive)
    picked = Gather(x, at)
    total = Tanh(picked)
    y = Reshape(total, flat)
}"""
DETERMINANTS = """g (float[2, 2] x) => (float y, float[2, 2] same) {
    [before] t = Tanh(x)
    [first] a = Det(t)
    [second] b = Det(x)
    [after] y = Add(a, b)
    same = Identity(x)
}"""
GROWING_LOOP = """g (float[2] x, int64 n) => (float[?] y, float[?] sums) {
    y, sums = Loop(n, "", x) <
    body = step (int64 i, bool go, float[?] old) => (bool on, float[?] new, float sum) {
        on = Identity(go)
        more = Tanh(x)
        new = Concat <axis = 0> (old, more)
        sum = ReduceSum <keepdims = 0> (new)
    }>
}"""
HALVING_LOOP = """g (float x) => (float[?] seen) {
    start = Greater(x, one)
    last, seen = Loop("", start, x) <
    body = step (int64 i, bool go, float old) => (bool on, float new, float y) {
        new = Mul(old, half)
        on = Greater(new, one)
        y = Identity(new)
    }>
}"""
UNEVEN_IF = """g (float[4] x) => (float[?] y) {
    sum = ReduceSum <keepdims = 0> (x)
    big = Greater(sum, one)
    y = If(big) <
        then_branch = twice () => (float[8] a) { a = Concat <axis = 0> (x, x) },
        else_branch = once () => (float[4] b) { b = Neg(x) }
    >
}"""
SCAN_WITH_DET = """g (float[2, T, 2] x) => (float last, float[T] y) {
    last, y = Scan(one, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_directions = [1],
        body = step (float old, float[2, 2] m) => (float new, float out) {
            d = Det(m)
            new = Add(old, d)
            out = Tanh(new)
        }
    >
}"""
WEIGHTS = {"flat": [-1], "one": np.float32(1), "half": np.float32(0.5)}


def model_of(graph):
    return parse_model(graph, {name: array for name, array in WEIGHTS.items() if name in graph})


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def assert_follows_onnx_runtime(graph, calls, **options):
    proto = model_of(graph)
    model, peer = recurro.compile(proto, **options), onnxruntime_runner(proto.SerializeToString())
    for feeds in calls:
        want = peer(feeds)
        assert_outputs_match(model.run(feeds), want)
    return model


def engines_of(model):
    return {node["name"]: node["engine"] for node in model.explain().to_dict()["nodes"]}


def test_a_size_may_depend_on_the_data(device):
    calls = [{"x": x} for x in (normal(9), normal(30), -np.ones(4, "f"), np.float32([0, 2]), normal(17))]
    model = assert_follows_onnx_runtime(SELECT, calls, device=device, fallback=False)
    assert set(engines_of(model).values()) <= {device, "folded"}


@pytest.mark.parametrize(
    ("graph", "calls"),
    [
        (GROWING_LOOP, [{"x": normal(2), "n": np.array(n)} for n in (3, 1, 40)]),
        (HALVING_LOOP, [{"x": np.array(x, "f")} for x in (100, 1.5, 0, 9)]),
        (UNEVEN_IF, [{"x": np.full(4, x, "f")} for x in (1, 0.1, 2)]),
    ],
    ids=["growing-carry", "open-trip-count", "uneven-branches"],
)
def test_control_flow_whose_shapes_vary_needs_no_fallback(graph, calls, device):
    model = assert_follows_onnx_runtime(graph, calls, device=device, fallback=False)
    assert set(engines_of(model).values()) <= {device, "folded"}


def test_only_the_odd_node_of_a_scan_goes_to_the_fallback(device):
    model = assert_follows_onnx_runtime(SCAN_WITH_DET, [{"x": normal(2, 5, 2)}], device=device)
    assert engines_of(model) == {"last": device, "d": "fallback", "new": device, "out": device}
    assert_outputs_match(model.run({"x": normal(2, 0, 2)}), {"last": np.array(1, "f"), "y": normal(0)})


def test_the_fallback_warns_once_and_is_explained(device):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = assert_follows_onnx_runtime(DETERMINANTS, [{"x": normal(2, 2)}] * 2, device=device)
    assert ["Det node 'first'" in str(warning.message) for warning in caught] == [True]
    assert engines_of(model) == {
        "before": device,
        "first": "fallback",
        "second": "fallback",
        "after": device,
        "same": "folded",
    }
    assert [(n.name, "Det" in n.reasons[0]) for n in model.explain().turned_away().nodes] == [
        ("first", True),
        ("second", True),
    ]
    assert kernel_kinds(model).count("fallback") == 2


@pytest.mark.parametrize("graph", [DETERMINANTS, SCAN_WITH_DET], ids=["outermost", "in-a-scan"])
def test_without_fallback_compile_refuses_the_node_by_name(graph):
    with pytest.raises(recurro.UnsupportedError, match=r"Det node .*'(first|d)'.*fallback=False"):
        recurro.compile(model_of(graph), fallback=False)


def test_a_split_model_fills_buffers_and_aliases_no_input():
    model, x, y = recurro.compile(model_of(DETERMINANTS), device="reference"), normal(2, 2), np.zeros((), "f")
    outputs = model.run({"x": x}, out={"y": y})
    np.testing.assert_allclose(y, np.linalg.det(np.tanh(x)) + np.linalg.det(x), rtol=1e-5)
    assert not np.shares_memory(outputs["same"], x)


def test_every_reason_against_a_node_is_given():
    graph = "g (string[2] a, string[2] b) => (string[2] y) { y = StringConcat(a, b) }"
    model = recurro.compile(parse_model(graph, opset=20))
    assert model.run({"a": np.array(["x", "y"]), "b": np.array(["1", "2"], object)})["y"].tolist() == [
        "x1",
        "y2",
    ]
    (node,) = model.explain().nodes
    assert [
        word in reason for word, reason in zip(["StringConcat", "'a'", "'b'"], node.reasons, strict=True)
    ] == [True] * 3


def test_sequences_pass_in_and_out():
    graph = "g (seq(float[2]) s, float[2] x) => (seq(float[2]) y) { t = Neg(x) y = SequenceInsert(s, t) }"
    model, x = recurro.compile(parse_model(graph), device="reference"), normal(2)
    np.testing.assert_equal(model.run({"s": [x], "x": x}), {"y": [x, -x]})
    assert engines_of(model) == {"t": "reference", "y": "reference"}


def test_threads_share_a_model_while_it_is_being_cut():
    model, calls = recurro.compile(model_of(SELECT), device="reference"), [normal(n) for n in range(60)]
    with ThreadPoolExecutor(8) as pool:
        for x, got in zip(calls, pool.map(lambda x: model.run({"x": x}), calls), strict=True):
            np.testing.assert_allclose(got["y"], np.tanh(x[x > 0]), rtol=1e-6)
