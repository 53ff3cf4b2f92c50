"""The GPU's integer products are exact."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import recurro
from recurro.compiler.pipeline import generate
from recurro.engines.cuda import CudaEngine
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.quantized import LAYERS, QuantizedLayer, integer_products
from support.random_graphs import Draft
from support.schedules import force


def test_integer_products_equal_numpys(gpu):
    model, feeds, want = integer_products()
    assert_outputs_match(recurro.compile(model, device="cuda", fallback=False).run(feeds), want)


@pytest.mark.parametrize(("channels", "on_cores"), [(85, True), (200, False)])
def test_a_convolution_of_bytes_is_exact_on_tensor_cores_until_its_sums_are_too_large(
    gpu, channels, on_cores
):
    rng = np.random.default_rng(0)
    x, w = (
        rng.integers(250, 256, (1, channels, 150), np.uint8),
        rng.integers(120, 128, (16, channels, 3), np.int8),
    )
    body = "y = ConvInteger<pads = [1, 1]>(x, w, z)"
    text = f"g (uint8[1, {channels}, 150] x) => (int32[1, 16, 150] y) {{ {body} }}"
    model = recurro.compile(parse_model(text, {"w": w, "z": np.array(1, np.uint8)}), device="cuda")
    windows = sliding_window_view(np.pad(x[0].astype(np.int32) - 1, ((0, 0), (1, 1))), 3, axis=1)
    np.testing.assert_array_equal(model.run({"x": x})["y"][0], np.einsum("cpk,ock->op", windows, w))
    assert ("tensor cores" in str(model.explain())) == on_cores


@pytest.mark.parametrize("name", ["lstm", "classic-gru"])
def test_a_quantized_layer_rounds_as_it_says(gpu, name):
    layer = LAYERS[name]
    y = recurro.compile(layer.model(), device="cuda", fallback=False).run(feeds := layer.feeds(4, 3))["Y"]
    np.testing.assert_allclose(y, layer.expected(feeds, y), atol=1e-5)


@pytest.mark.parametrize(
    "wanted",
    [
        {"exchange": "cluster", "rows": 16, "feeds": True, "is_grouped": True, "in_shared": True},
        {"exchange": "grid", "rows": 2, "parts": 2},
        {"exchange": "launch"},
    ],
    ids=lambda wanted: wanted["exchange"],
)
def test_every_family_of_schedules_multiplies_bytes(gpu, wanted, monkeypatch):
    force(monkeypatch, **wanted)
    layer = QuantizedLayer("GRU", 20, 140)
    model = recurro.compile(layer.model(), device="cuda", fallback=False)
    y = model.run(feeds := layer.feeds(4, 9))["Y"]
    np.testing.assert_allclose(y, layer.expected(feeds, y), atol=1e-5)
    assert wanted["exchange"] == "launch" or "int8 on tensor cores" in str(model.explain())


@pytest.mark.parametrize(("dtype", "point"), [(np.uint8, 127), (np.int8, -3)])
def test_quantizing_rounds_the_exact_quotient_beside_every_tie(gpu, dtype, point):
    scale, limits = np.float32(0.0088235298), np.iinfo(dtype)
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * scale
    beside = [(ties.view(np.int32) + n).view(np.float32) for n in range(-2, 3)]
    x = np.concatenate([*beside, np.float32([np.inf, -np.inf, 3e38, 1e-44, -0.0])])
    text = f"g (float[{x.size}] x) => ({np.dtype(dtype)}[{x.size}] y) {{ y = QuantizeLinear(x, s, p) }}"
    model = recurro.compile(
        parse_model(text, {"s": np.array(scale), "p": np.array(point, dtype)}), device="cuda"
    )
    with np.errstate(over="ignore"):
        want = np.clip(np.rint(x / scale) + point, limits.min, limits.max).astype(dtype)
    np.testing.assert_array_equal(model.run({"x": x})["y"], want)


def test_a_row_has_the_same_bits_in_every_family_of_schedules(gpu, monkeypatch):
    layer, results = QuantizedLayer("LSTM", 20, 40), []
    for exchange in ("launch", "cluster"):
        force(monkeypatch, exchange=exchange)
        results.append(recurro.compile(layer.model(), device="cuda").run(layer.feeds(6, 5)))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(("depth", "units"), [(256, 128), (203, 260)])
def test_a_large_product_of_bytes_is_exact_in_the_library(gpu, depth, units):
    draft = Draft()
    x, w = (draft.rng.integers(-128, 128, shape, np.int8) for shape in ((701, depth), (depth, units)))
    graph, signature = draft.finish([draft.input(*x.shape, values=x) @ draft.builder.constant(w)])
    compiled = generate(graph, signature, CudaEngine())
    np.testing.assert_array_equal(compiled.executable.run([x], {}, [None], None)[0], x.astype(np.int32) @ w)
    assert "cuBLASLt" in compiled.kernels[-1].note
