"""A layer whose steps are bulk products is right in every type, and however blocks share a step."""

import math

import numpy as np
import pytest

import recurro
from recurro.engines.cuda import CudaEngine
from recurro.ops.array import transpose
from recurro.ops.builder import pointwise
from support.compare import assert_outputs_match
from support.layers import Layer
from support.quantized import QuantizedLayer
from support.random_graphs import Draft
from support.scan_layers import ScanLayer
from support.schedules import force, force_bulk

MASKED = {"optional": ("B", "sequence_lens", "initial_h"), "attributes": {"direction": "bidirectional"}}
LSTM = Layer("LSTM", 8, 70, dtype="float16", **MASKED)
BACKWARD = ScanLayer("lstm_backward", 6, 52, dtype="float16")


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("layer", "batch", "wanted"),
    [
        (BACKWARD, 11, {"rows": 64, "units": 48, "parts": 2}),
        on_gpu(LSTM, 70, {"rows": 64, "units": 16, "common": "weights"}),
        on_gpu(LSTM, 300, {"rows": 128, "units": 32, "common": "operand"}),
        on_gpu(LSTM, 4500, {"rows": 64, "units": 16, "common": "weights"}),
        on_gpu(Layer("LSTM", 8, 333, dtype="float16", fed=("W", "R")), 200, {"rows": 128, "units": 64}),
        on_gpu(Layer("GRU", 8, 601, dtype="float16", **MASKED), 3, {"parts": 2}),
        on_gpu(Layer("RNN", 8, 1100, dtype="bfloat16"), 130, {"rows": 128, "parts": 4}),
        on_gpu(ScanLayer("projected_lstm", 6, 150, 75, dtype="float16"), 65, {}),
        on_gpu(ScanLayer("layer_norm_lstm", 6, 144, dtype="float16"), 65, {}),
    ],
)
def test_steps_in_16_bits_are_right(layer, batch, wanted, gpu, monkeypatch):
    force(monkeypatch, exchange="launch")
    force_bulk(monkeypatch, **wanted)
    model, feeds = recurro.compile(layer.model(), device="cuda", fallback=False), layer.feeds(3, batch)
    want = layer.expected(feeds)
    for _ in range(1 if gpu == "emulated" else 3):  # The later calls are graphs.
        assert_outputs_match(model.run(feeds), want, atol=2**-6 if layer.dtype == "bfloat16" else None)
    assert "bulk tiles" in model.explain().text(full=True)


@pytest.mark.gpu
def test_steps_in_tf32_are_good_to_ten_bits(gpu, monkeypatch):
    force(monkeypatch, exchange="launch")
    force_bulk(monkeypatch)
    layer = Layer("GRU", 8, 37, fed=("W", "R"))
    model, feeds = recurro.compile(layer.model(), device="cuda", precision="tf32"), layer.feeds(3, 5)
    assert_outputs_match(model.run(feeds), layer.expected(feeds), atol=2**-10)
    assert "tf32 on tensor cores" in model.explain().text(full=True)


@pytest.mark.gpu
def test_steps_of_bytes_are_exact_in_parts(gpu, monkeypatch):
    force(monkeypatch, exchange="launch")
    force_bulk(monkeypatch, parts=2)
    layer = QuantizedLayer("LSTM", 20, 520)
    model = recurro.compile(layer.model(), device="cuda", fallback=False)
    y = model.run(feeds := layer.feeds(4, 70))["Y"]
    np.testing.assert_allclose(y, layer.expected(feeds, y), atol=1e-5)


@pytest.mark.gpu
def test_a_rotated_step_is_right_as_a_product_of_the_library_and_a_map(gpu, monkeypatch):
    force(monkeypatch, exchange="launch")
    monkeypatch.setattr("recurro.engines.cuda.recurrence.schedule.launched._STEP_FACTOR", 0)
    layer = ScanLayer("lstm_backward", 6, 260, dtype="float16")
    model = recurro.compile(layer.model(), device="cuda", fallback=False)
    for steps in (1, 4):
        assert_outputs_match(model.run(feeds := layer.feeds(steps, 70)), layer.expected(feeds))
    assert "bulk tiles" not in model.explain().text(full=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_weight_s_gradient_is_summed_in_pieces(dtype, gpu, monkeypatch):
    monkeypatch.setattr("recurro.engines.cuda.contraction.large.least_cycles", lambda *_: -math.inf)
    draft = Draft()
    x, g = (
        draft.input(*s, values=draft.rng.integers(-1, 2, s).astype(dtype)) for s in ((9001, 250), (9001, 261))
    )
    y = pointwise("abs", transpose(x, (1, 0)) @ g)
    assert any("bulk tiles" in kernel.note for kernel in draft.check([y], CudaEngine()).kernels)
