"""Large weights are packed once for all of a model's variants, in strips that every tile reads right."""

import numpy as np
import pytest

import recurro
from recurro.engines.cpu.kernel import frame
from support.graphs import parse_model
from support.weights import SHAPES, held_bytes, layer, sequence, weight

pytestmark = pytest.mark.usefixtures("every_model_is_large")


def plain_bytes(proto):
    return sum(len(tensor.raw_data) for tensor in proto.graph.initializer)


def product(size):
    return parse_model(
        "g (float[T, B, I] x) => (float[T, B, N] y) { y = MatMul(x, w) }", {"w": weight(size, 333)}
    )


def convolution(size):
    body = "t = Transpose <perm = [1, 2, 0]> (x) y = Conv <pads = [1, 1]> (t, w)"
    return parse_model(
        f"g (float[T, B, I] x) => (float[B, N, T] y) {{ {body} }}", {"w": weight(200, size, 3)}
    )


MODELS = {
    "lstm": lambda size: layer("LSTM", size),
    "two directions": lambda size: layer("LSTM", size, direction="bidirectional"),
    "gru": lambda size: layer("GRU", size, linear_before_reset=1),
    "classic gru": lambda size: layer("GRU", size),
    "product": product,
    "convolution": convolution,
}


@pytest.mark.parametrize(("size", "threads"), [(128, 1), (150, 2)])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_seven_shapes_get_right_answers_from_one_copy(name, size, threads):
    proto = MODELS[name](size)
    model, oracle = recurro.compile(proto, threads=threads), recurro.compile(proto, device="reference")
    for shape in SHAPES:
        feeds = sequence(*shape, size)
        np.testing.assert_allclose(model.run(feeds)["y"], oracle.run(feeds)["y"], atol=1e-5)
    # With one step, a convolution meets only its middle tap, which is packed apart.
    assert 1 <= held_bytes(model) / plain_bytes(proto) < (1.5 if name == "convolution" else 1.15)


def test_deep_strips_are_staggered_and_taken_in_pieces(small_l2):
    model, feeds = recurro.compile(product(1024), threads=1), sequence(5, 9, 1024)
    np.testing.assert_allclose(model.run(feeds)["y"], feeds["x"].astype(float) @ weight(1024, 333), atol=1e-5)
    assert "a piece of the depth" in str(model.explain())


@pytest.mark.parametrize("size", [128, 150])
def test_frames_blocks_and_pools_of_a_cell_share_its_weights(size):
    text = """g (float[1, N] x, float[1, N] h) => (float[1, N] y, float[1, N] following) {
        both = Concat <axis = 1> (x, h) sums = MatMul(both, w) a, b = Split <axis = 1> (sums)
        gate = Sigmoid(a) value = Tanh(b) following = Mul(gate, value) y = Neg(following)
    }""".replace("N]", f"{size}]")
    proto, frames = parse_model(text, {"w": weight(2 * size, 2 * size)}), sequence(40, 1, size)["x"]
    model, state = recurro.compile(proto, threads=1), {"following": "h"}
    stream, pool = model.stream(state), model.pool(32, state)
    want = np.stack([stream.push({"x": x})["y"] for x in frames])
    np.testing.assert_allclose(model.stream(state).push_many({"x": frames})["y"], want, atol=1e-5)
    pooled = pool.push([pool.open() for _ in range(20)], {"x": frames[[0] * 20]})["y"]
    np.testing.assert_allclose(pooled, want[[0] * 20], atol=1e-5)
    assert held_bytes(model) < 1.15 * plain_bytes(proto)


@pytest.mark.parametrize("start", ["compile", "plan"])
def test_a_weight_is_not_packed_again_for_another_shape(start, tmp_path, monkeypatch):
    model = recurro.compile(layer("LSTM", 128), threads=1)
    model.run(sequence(*SHAPES[0], 128))
    if start == "plan":
        model.save(tmp_path / "m.rcr")
        model = recurro.load(tmp_path / "m.rcr", trusted=True)
    packed, precompute = [], frame.precompute
    monkeypatch.setattr(frame, "precompute", lambda kernel: packed.append(kernel) or precompute(kernel))
    for shape in SHAPES[1:]:
        model.run(sequence(*shape, 128))
    assert not packed


def test_weights_that_differ_only_in_their_values_are_not_taken_for_each_other():
    a, feeds = weight(128, 128), sequence(2, 3, 128)
    text = "g (float[T, B, I] x) => (float[T, B, N] y) { p = MatMul(x, a) t = Tanh(p) y = MatMul(t, b) }"
    got = recurro.compile(parse_model(text, {"a": a, "b": -a})).run(feeds)["y"]
    np.testing.assert_allclose(got, np.tanh(feeds["x"] @ a) @ -a, atol=1e-5)
