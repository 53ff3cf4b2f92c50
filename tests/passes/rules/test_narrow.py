"""With a precision of 16 bits, a model is the one whose weights were rounded, unless the machine has
instructions for two factors in bfloat16."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import recurro
from recurro.engines.cpu import engine
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.layer_oracle import evaluate_layer
from support.layers import Layer

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
LAYER = Layer("LSTM", 40, 67, {"direction": "bidirectional"})
PRODUCTS = (
    """g (float[N, 9, 6] x) => (float[N, 20, 5] y) { c = Conv <pads = [1, 1]> (x, w) y = MatMul(c, v) }"""
)


@pytest.fixture(autouse=True)
def _without_a_matrix_unit(monkeypatch):
    target = engine.host_target().without_matrix_unit()
    monkeypatch.setattr(engine, "host_target", lambda: target)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(("op", "steps", "batch"), [("LSTM", 50, 1), ("GRU", 4, 11), ("LSTM", 1, 1)])
def test_a_layer_has_rounded_weights_and_float32_all_else(precision, op, steps, batch, set_costs):
    set_costs(has_quick_bfloat16=False)
    layer = replace(LAYER, op=op)
    feeds, weights = layer.feeds(steps, batch), layer.stored_weights()
    weights |= {name: weights[name].astype(DTYPES[precision]) for name in "WR"}
    want = {
        name: y.astype(np.float32)
        for name, y in evaluate_layer(op, layer.attributes, weights | feeds).items()
    }
    assert_outputs_match(recurro.compile(layer.model(), precision=precision).run(feeds), want, atol=2e-6)


@pytest.mark.parametrize("precision", DTYPES)
def test_products_and_convolutions_have_rounded_weights(precision):
    weights, feeds = {"w": normal(20, 9, 3), "v": normal(6, 5)}, {"x": normal(2, 9, 6)}
    rounded = {name: w.astype(DTYPES[precision]).astype(np.float32) for name, w in weights.items()}
    want = recurro.compile(parse_model(PRODUCTS, rounded), device="reference").run(feeds)
    assert_outputs_match(
        recurro.compile(parse_model(PRODUCTS, weights), precision=precision).run(feeds), want
    )


def test_packed_weights_take_half_the_room_and_a_plan_keeps_them_so(tmp_path):
    sizes, outputs, feeds = {}, {}, LAYER.feeds(3, 1)
    for precision in ("fp32", "fp16"):
        model = recurro.compile(LAYER.model(), precision=precision)
        outputs[precision] = model.run(feeds)
        model.save(path := tmp_path / f"{precision}.rcr")
        sizes[precision] = path.stat().st_size
    assert sizes["fp32"] - sizes["fp16"] > 0.95 * 2 * sum(LAYER.stored_weights()[name].size for name in "WR")
    assert_outputs_match(
        recurro.load(path, device="cpu", trusted=True).run(feeds), outputs["fp16"], atol=0, rtol=0
    )


def test_the_factors_of_a_fourier_transform_are_no_weights():
    model, x = parse_model("g (float[3, 64, 1] x) => (float[3, 64, 2] y) { y = DFT(x) }"), normal(3, 64, 1)
    y = recurro.compile(model, precision="bf16").run({"x": x})["y"]
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.fft(x[..., 0]), atol=1e-4)


def test_a_weight_too_large_for_fp16_is_refused_by_name():
    text = "g (float[2, 3] x) => (float[2, 3] y) { t = Transpose(big) m = MatMul(x, t) y = Add(m, bias) }"
    weights = {"big": np.eye(3, dtype=np.float32), "bias": np.float32([1e9] * 3)}
    recurro.compile(parse_model(text, weights), precision="fp16")
    model = parse_model(text, weights | {"big": 7e4 * weights["big"]})
    with pytest.raises(recurro.ModelError, match="the weight 'big' holds 70000, which is too large for fp16"):
        recurro.compile(model, precision="fp16")
    recurro.compile(model, precision="bf16")


@pytest.mark.parametrize(("rows", "is_wide"), [(1, False), (40, True)])
def test_weights_that_serve_many_rows_are_rounded_but_packed_wide(rows, is_wide):
    x, w = normal(rows, 300), normal(300, 100) / 16
    text = f"g (float[{rows}, 300] x) => (float[{rows}, 100] y) {{ y = MatMul(x, w) }}"
    model = recurro.compile(parse_model(text, {"w": w}), precision="fp16")
    want = x.astype(np.float64) @ w.astype(np.float16).astype(np.float64)
    np.testing.assert_allclose(model.run({"x": x})["y"], want, atol=1e-5)
    assert ("float16 weights, packed as float32" in str(model.explain())) == is_wide
