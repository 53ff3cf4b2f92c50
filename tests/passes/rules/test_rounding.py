"""A machine with instructions for bfloat16 rounds both factors of a product, and nothing else."""

import ml_dtypes
import numpy as np
import pytest

import recurro
from recurro.engines.cpu.machine.target import host_target
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.layer_oracle import evaluate_layer
from support.layers import Layer

pytestmark = pytest.mark.skipif(not host_target().dots_bfloat16, reason="the CPU does not multiply bfloat16")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize(("op", "steps", "batch"), [("LSTM", 6, 3), ("GRU", 1, 1)])
def test_a_layer_rounds_its_input_and_a_copy_of_its_state(op, steps, batch):
    layer = Layer(op, 40, 35, {"direction": "bidirectional"})
    feeds = layer.feeds(steps, batch)
    model = recurro.compile(layer.model(), precision="bf16")
    got = model.run(feeds)
    for name, want in layer.expected_in_bf16(feeds).items():
        # A state that lies at a tie may round the other way than in float64, which shows in its row alone.
        errors = np.abs(got[name] - want)
        assert np.median(errors) < 1e-6 and errors.max() < 2e-3
    assert "bfloat16 weights" not in str(model.explain())


@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ("MatMul(x, w)", (3, 45), (45, 20)),
        ("MatMul(w, x)", (45, 19), (20, 45)),
        ("Conv <pads = [1, 1]> (x, w)", (2, 13, 6), (20, 13, 3)),
        ("Conv <pads = [1, 1, 1, 1]> (x, w)", (1, 64, 20, 20), (64, 64, 3, 3)),
    ],
)
def test_a_product_rounds_both_factors(node, x, w):
    text, x, w = f"g (float{list(x)} x) => (float[?] y) {{ y = {node} }}", normal(*x), normal(*w) / 8
    exact = recurro.compile(parse_model(text, {"w": rounded(w)}), device="reference")
    model = recurro.compile(parse_model(text, {"w": w}), precision="bf16")
    assert_outputs_match(model.run({"x": x}), exact.run({"x": rounded(x)}), atol=1e-4)
    assert "bfloat16 weights" not in str(model.explain())


@pytest.mark.parametrize("rows", [2, 20])
def test_two_inputs_are_rounded_if_enough_rows_pay_for_that(rows):
    text = f"g (float[{rows}, 40] x, float[40, 24] w) => (float[{rows}, 24] y) {{ y = MatMul(x, w) }}"
    x, w = normal(rows, 40), normal(40, 24)
    y = recurro.compile(parse_model(text), precision="bf16").run({"x": x, "w": w})["y"]
    np.testing.assert_allclose(y, rounded(x) @ rounded(w) if rows > 2 else x @ w, atol=1e-5)


def test_a_self_attention_is_rounded_however_short_its_first_call():
    text = "g (float[T, 40] q, float[T, 40] k) => (float[T, T] y) { y = Gemm <transB = 1> (q, k) }"
    model, q, k = recurro.compile(parse_model(text), precision="bf16"), normal(50, 40), normal(51, 40)[1:]
    model.run({"q": q[:4], "k": k[:4]})
    np.testing.assert_allclose(model.run({"q": q, "k": k})["y"], rounded(q) @ rounded(k).T, atol=1e-5)


def test_a_float32_model_that_widens_its_weights_rounds_nothing():
    text = """g (float[9, 40] x, bfloat16[40, 24] w) => (float[9, 24] y) {
        wide = Cast <to = 1> (w) y = MatMul(x, wide) }"""
    x, w = normal(9, 40), normal(40, 24).astype(ml_dtypes.bfloat16)
    y = recurro.compile(parse_model(text)).run({"x": x, "w": w})["y"]
    np.testing.assert_allclose(y, x.astype(np.float64) @ w.astype(np.float64), atol=1e-5)


def test_a_sequence_that_lies_channels_first_is_rounded_into_whole_vectors():
    text = """g (float[40, 2, 7] x) => (float[7, 1, 2, 32] y) {
        t = Transpose <perm = [2, 1, 0]> (x) y = RNN <hidden_size = 32> (t, w, r) }"""
    x, w, r = normal(40, 2, 7), normal(1, 32, 40) / 8, normal(1, 32, 32) / 8
    model = recurro.compile(parse_model(text, {"w": w, "r": r}), precision="bf16")
    want = evaluate_layer("RNN", {}, {"X": x.T, "W": rounded(w), "R": rounded(r)}, rounds_vectors=True)
    assert np.median(np.abs(model.run({"x": x})["y"] - want["Y"])) < 1e-6
    assert "bfloat16 weights" not in str(model.explain())


def test_rounding_keeps_the_denormals_that_reach_a_logarithm():
    text = "g (float[16, 40] x) => (float[16, 24] y) { m = MatMul(x, w) y = Log(m) }"
    x, w = (
        np.full((16, 40), 2**-130, np.float32),
        np.full((40, 24), 2, np.float32) ** np.arange(24, dtype="f"),
    )
    y = recurro.compile(parse_model(text, {"w": w}), precision="bf16").run({"x": x})["y"]
    np.testing.assert_allclose(y, np.log(x.astype(np.float64) @ w), rtol=1e-6)
