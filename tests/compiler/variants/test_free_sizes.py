"""After a model's first call, new values of its free sizes compile nothing."""

import re

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.peer import onnxruntime_runner

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32) / 4


#: A window of 5 and a pool of 3 leave one frame of 7 to 9 samples, and none of fewer.
FRAMES = """g (float[?, 1, ?] x) => (float[?, 2, ?, 4] y) {
    c = Conv(x, filters)
    p = MaxPool<kernel_shape = [3], strides = [3]>(c)
    t = Transpose<perm = [2, 0, 1]>(p)
    y = LSTM<hidden_size = 4, direction = "bidirectional">(t, W, R)
}"""
#: The shape of x, and the number of its positive elements, both cross the cut.
POSITIVE = """g (float[B, 3, T] x) => (float[?] y, float[B, 3, T] z) {
    shape = Shape(x)
    flat = Reshape(x, any)
    mask = Greater(flat, zero)
    y = Compress(flat, mask)
    total = ReduceSum<keepdims = 0>(y)
    moved = Add(flat, total)
    z = Reshape(moved, shape)
}"""
CONSTANTS = {"zero": [0], "one": [1], "two": [2], "tail": [-32], "end": [2**63 - 1], "none": [0, 0, 0]}
CONSTANTS |= {"start": np.int64(0), "step": np.int64(1), "yes": np.True_}
ALONG_THE_LENGTH = {
    "odd": "y = Slice(x, one, end, one, two)",
    "tail": "y = Slice(x, tail, end, one)",
    "best": "y, at = TopK(x, one)",
    "reflected": """n = Shape<start = 1>(x) odd = Mod(n, two) pads = Concat<axis = 0>(none, odd)
        y = Pad<mode = "reflect">(x, pads)""",
    "resized": """shape = Shape(x) half = Slice(x, zero, end, one, two)
        y = Resize<mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">
            (half, "", "", shape)""",
    "counted": """shape = Shape(x) n = Gather(shape, step) h = Gather<axis = 1>(x, start)
        last, y = Loop("", yes, h)
        <body = b (int64 t, bool go, float[2] s) => (bool on, float[2] u, float[2] v) {
            column = Gather<axis = 1>(x, t) u = Add(s, column) v = Tanh(u)
            next = Add(t, step) on = Less(next, n)
        }>""",
}
CELL = "g (float[T, B, 32] x) => (float[T, 1, B, 32] y) { y = GRU<hidden_size = 32>(x, W, R) }"
GRU = {"W": floats(1, 96, 32), "R": floats(1, 96, 32)}


def follow(proto, inputs, compilations, **options):
    """The model, and the number of variants that each call compiled."""
    model, peer = recurro.compile(proto, **options), onnxruntime_runner(proto.SerializeToString())
    counts = []
    for x in inputs:
        assert_outputs_match(model.run({"x": x}), peer({"x": x}))
        counts.append(compilations())
    return model, counts


@pytest.mark.parametrize("first", [(1, 1, 7), (3, 1, 40)])
def test_a_batch_or_a_derived_length_may_be_one_in_any_call(compilations, first):
    weights = {"filters": floats(3, 1, 5), "W": floats(2, 16, 3), "R": floats(2, 16, 4)}
    shapes = [first, (4, 1, 9), (1, 1, 10), (2, 1, 101), (1, 1, 7)]
    model, counts = follow(parse_model(FRAMES, weights), [floats(*x) for x in shapes], compilations)
    assert counts == [1, 0, 0, 0, 0]
    (kernel,) = [x for x in model.explain().to_dict()["kernels"] if x["kind"] == "recurrence"]
    assert "1 stage;" in kernel["note"]


@pytest.mark.parametrize("name", ALONG_THE_LENGTH)
def test_no_parity_or_threshold_of_a_length_compiles(compilations, name):
    graph = f"g (float[2, T] x) => (float[?, ?] y) {{ {ALONG_THE_LENGTH[name]} }}"
    proto = parse_model(graph, {x: value for x, value in CONSTANTS.items() if re.search(rf"\b{x}\b", graph)})
    inputs = [floats(2, n) for n in (60, 61, 15, 2, 1, 300) if n > 1 or name != "reflected"]
    assert sum(follow(proto, inputs, compilations)[1]) == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_a_size_from_the_data_may_be_zero_in_any_call(compilations, any_device, sign):
    proto = parse_model(POSITIVE, {"any": [-1], "zero": np.float32(0)})
    inputs = [sign * abs(floats(1, 3, 1)), floats(2, 3, 5), -abs(floats(4, 3, 2)), floats(1, 3, 9)]
    assert follow(proto, inputs, compilations, device=any_device)[1] == [2, 0, 0, 0]


def test_a_layer_that_the_data_leaves_no_steps_has_zero_final_states():
    graph = """g (float[T, 1, 32] x, bool[T] kept, float[1, 1, 32] first) => (float[1, 1, 32] last) {
        some = Compress<axis = 0>(x, kept)
        y, last = GRU<hidden_size = 32>(some, W, R, "", "", first)
    }"""
    model = recurro.compile(parse_model(graph, GRU), device="reference")
    for count in (3, 0, 2):
        feeds = {"x": floats(4, 1, 32), "kept": np.arange(4) < count, "first": floats(1, 1, 32)}
        assert model.run(feeds)["last"].any() == bool(count)


def test_a_fed_scale_of_a_free_size_serves_the_whole_tensor_or_each_row():
    graph = "g (int8[2, 3] x, float[N] scale) => (float[2, 3] y) { y = DequantizeLinear<axis = 0>(x, scale) }"
    model, x = recurro.compile(parse_model(graph), device="reference"), np.ones((2, 3), np.int8)
    for scale in (floats(1), floats(2)):
        np.testing.assert_array_equal(model.run({"x": x, "scale": scale})["y"], x * scale[:, None])


@pytest.mark.parametrize(("steps", "shape"), [(1, "steps=1 rows=2"), (9, "steps=s0 rows=2")])
def test_a_companion_keeps_serving_the_sizes_of_the_first_call(compilations, steps, shape):
    inputs = [floats(steps, 2, 32), floats(5, 7, 32), floats(steps, 2, 32)]
    model, counts = follow(parse_model(CELL, GRU), inputs, compilations)
    assert counts == [2, 0, 0]
    assert shape in model.explain().to_dict()["kernels"][0]["shape"]


def test_threads_share_the_units_of_one_row_and_the_rows_of_a_later_batch(compilations):
    graph = """g (float[T, B, 256] x) => (float[T, 1, B, 256] y) {
        u = MatMul(x, V) v = MatMul(u, V) y = RNN<hidden_size = 256>(v, W, R)
    }"""
    weights = {"V": floats(256, 256) / 4, "W": floats(1, 256, 256) / 4, "R": floats(1, 256, 256) / 8}
    inputs = [floats(*shape, 256) for shape in [(200, 1), (1, 1), (150, 2), (90, 7), (3, 140)]]
    assert follow(parse_model(graph, weights), inputs, compilations, threads=4)[1] == [1, 0, 0, 0, 0]


def test_the_disk_cache_serves_a_first_call_of_another_length(compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("RECURRO_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "model.onnx"
    path.write_bytes(parse_model("g (float[T, 2] x) => (float[T, 2] y) { y = Relu(x) }").SerializeToString())
    for length, count in [(40, 1), (99, 0)]:
        x = floats(length, 2)
        np.testing.assert_array_equal(recurro.compile(path).run({"x": x})["y"], np.maximum(x, 0))
        assert compilations() == count
