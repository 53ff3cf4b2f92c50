"""Every family of schedules computes every kind of step."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import recurro
from recurro.engines.cuda import CudaEngine, engine
from recurro.ops.array import concat, flip, split, squeeze, stack, where
from recurro.ops.builder import pointwise
from recurro.ops.control import scan
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.layers import Layer
from support.random_graphs import Draft
from support.scan_layers import ScanLayer
from support.schedules import force

MASKED = {"optional": ("B", "sequence_lens", "initial_h"), "attributes": {"direction": "bidirectional"}}
LINEAR_GRU = {"optional": ("B", "initial_h"), "attributes": {"linear_before_reset": 1}}


def check(layer, steps=5, batch=11, **options):
    feeds = layer.feeds(steps, batch)
    model = recurro.compile(layer.model(), device="cuda", fallback=False, **options)
    assert_outputs_match(model.run(feeds), layer.expected(feeds))
    return model


HALF_LSTM, HALF_GRU = Layer("LSTM", 8, 70, dtype="float16", **MASKED), Layer("GRU", 8, 44, dtype="float16")
HALF_BACKWARD = ScanLayer("lstm_backward", 6, 61, dtype="float16")
CASES = [
    (HALF_LSTM, {"exchange": "block", "rows": 8}),
    (HALF_LSTM, {"exchange": "cluster", "rows": 4, "tiles": 2, "parts": 2}),
    (HALF_LSTM, {"exchange": "grid", "rows": 8, "tiles": 2}),
    (HALF_GRU, {"exchange": "cluster", "rows": 1}),
    (HALF_GRU, {"exchange": "grid", "rows": 2, "parts": 2}),
    (Layer("GRU", 8, 64, dtype="float16", **LINEAR_GRU), {"exchange": "cluster", "rows": 8, "in_l2": True}),
    (Layer("LSTM", 8, 70, **MASKED), {"gathers": True, "is_split": False, "rows": 8, "lanes": 4}),
    (Layer("LSTM", 8, 37, fed=("W", "R")), {"exchange": "grid", "rows": 4, "lanes": 16, "tiles": 3}),
    (Layer("GRU", 8, 150, dtype="float64"), {"exchange": "block", "lanes": 32}),
    (Layer("RNN", 8, 33, dtype="float64"), {"exchange": "cluster", "rows": 2}),
    (ScanLayer("projected_lstm", 6, 50, 5), {"exchange": "cluster", "blocks": 4}),
    (ScanLayer("layer_norm_lstm", 6, 21), {"exchange": "cluster", "rows": 4, "tiles": 2}),
    (ScanLayer("gate_norm_lstm", 6, 21), {"exchange": "grid", "rows": 2}),
    (ScanLayer("lstm_backward", 6, 21), {"exchange": "grid"}),
    (ScanLayer("lstm_backward", 6, 21, dtype="float16"), {"exchange": "cluster"}),
    (HALF_BACKWARD, {"sections": 4, "exchange": "cluster", "rows": 8, "tiles": 2}),
    (HALF_BACKWARD, {"sections": 8, "exchange": "cluster", "rows": 2, "parts": 2}),
    (HALF_BACKWARD, {"sections": 4, "blocks": 8, "exchange": "grid", "rows": 4, "tiles": 3}),
    (ScanLayer("lstm_backward", 6, 21), {"sections": 3, "blocks": 6, "exchange": "grid", "lanes": 8}),
    (ScanLayer("layer_norm_lstm", 6, 44, dtype="float16"), {"exchange": "grid", "rows": 8}),
    (ScanLayer("gate_norm_lstm", 6, 21), {"exchange": "block"}),
    (ScanLayer("ind_rnn", 6, 300), {}),
    (HALF_GRU, {"exchange": "cluster", "rows": 8}),
    (Layer("LSTM", 8, 70, **MASKED), {"is_split": True, "has_couriers": True, "rows": 4, "tiles": 2}),
    (ScanLayer("lstm_backward", 6, 29), {"is_split": True, "sections": 4, "exchange": "cluster", "rows": 8}),
    (HALF_LSTM, {"exchange": "launch"}),
    (Layer("GRU", 8, 37, fed=("W", "R"), **MASKED), {"exchange": "launch"}),
    (ScanLayer("layer_norm_lstm", 6, 21), {"exchange": "launch"}),
]


def case_name(value):
    if isinstance(value, dict):
        return "-".join(f"{key}={x}" for key, x in value.items())
    return f"{getattr(value, 'op', None) or value.name}-{value.dtype}"


@pytest.mark.parametrize(("layer", "wanted"), CASES, ids=case_name)
@pytest.mark.sampled
def test_a_forced_schedule_is_right(layer, wanted, gpu, monkeypatch):
    force(monkeypatch, **wanted)
    check(layer, steps=11 if wanted.get("exchange") == "grid" else 5)


def test_a_grid_takes_more_rows_than_it_holds_in_turns(gpu, monkeypatch):
    force(monkeypatch, exchange="grid", rows=1, blocks=16, lanes=32)
    check(Layer("RNN", 4, 16), steps=3, batch=20)


@pytest.mark.parametrize(
    "wanted",
    [{"exchange": "block", "rows": 2}, {"exchange": "cluster", "rows": 8}, {"exchange": "grid", "parts": 2}],
    ids=case_name,
)
def test_tf32_is_on_tensor_cores_and_good_to_its_ten_bits(wanted, gpu, monkeypatch):
    force(monkeypatch, **wanted)
    layer = Layer("GRU", 8, 70, **LINEAR_GRU)
    model, feeds = recurro.compile(layer.model(), device="cuda", precision="tf32"), layer.feeds(5, 11)
    assert_outputs_match(model.run(feeds), layer.expected(feeds), atol=2**-10)
    assert "tf32 on tensor cores" in str(model.explain())


@pytest.mark.parametrize("exchange", ["block", "cluster", "grid"])
def test_teams_whose_rows_end_early_leave_zeros_and_their_last_states(exchange, gpu, monkeypatch):
    force(monkeypatch, exchange=exchange, rows=2)
    layer = Layer("GRU", 4, 40, optional=MASKED["optional"], attributes={"direction": "bidirectional"})
    feeds = layer.feeds(7, 6) | {"sequence_lens": np.array([0, 0, 2, 3, 7, 1], np.int32)}
    feeds["X"] = np.nan_to_num(feeds["X"])
    assert_outputs_match(recurro.compile(layer.model(), device="cuda").run(feeds), layer.expected(feeds))


def test_a_choice_that_no_schedule_has_is_refused(gpu, monkeypatch):
    force(monkeypatch, rows=64)
    with pytest.raises(recurro.UnsupportedError, match="no schedule with rows 64"):
        check(Layer())


def test_a_state_too_wide_for_shared_memory_is_kept_in_global_memory(gpu):
    draft = Draft()
    first, xs = draft.input(2, 40_000), draft.input(3, 2, 40_000)

    def step(carries, current):
        state = flip(carries[0], 1) * current[0]
        return [state], [state]

    finals, stacks = scan(draft.builder, step, [first], [xs], 3)
    compiled = draft.check([*finals, *stacks], CudaEngine())
    assert "recurrence" in {kernel.kind for kernel in compiled.kernels}


@pytest.mark.parametrize("exchange", ["block", "cluster"])
def test_a_packed_carry_beside_integer_and_bool_ones_is_right(exchange, gpu, monkeypatch):
    force(monkeypatch, exchange=exchange)
    draft = Draft()
    weights, xs = draft.weights(24, 24, scale=0.2), draft.input(6, 3, 24)
    first = [draft.input(3, 48), draft.input(3, 24, values=np.arange(72).reshape(3, 24))]
    first.append(draft.input(3, 24, values=np.arange(72).reshape(3, 24) % 3 == 0))

    def step(carries, current):
        (h, c), counts, flags = split(carries[0], 2), *carries[1:]
        h = pointwise("tanh", c @ weights + current[0]) + flip(h, 1)
        return [concat([h, where(flip(flags, 1), c, h)], 1), flip(counts, 1) + counts, h < 0], [h]

    finals, stacks = scan(draft.builder, step, first, [xs], 6)
    compiled = draft.check([finals[0], finals[1], where(finals[2], finals[1], 0), *stacks], CudaEngine())
    assert "recurrence" in {kernel.kind for kernel in compiled.kernels}


def test_a_free_batch_has_a_schedule_for_each_range_and_compiles_once(gpu):
    layer = Layer("RNN", 4, 96)
    model = check(layer, batch=3, shapes={"X": ("T", "N", 4)})
    kernels = model.explain().to_dict()["kernels"]
    for batch in (9, 70):
        feeds = layer.feeds(2, batch)
        assert_outputs_match(model.run(feeds), layer.expected(feeds))
        assert model.explain().to_dict()["kernels"] == kernels


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_lower_precision_puts_a_float32_layer_on_tensor_cores(precision, dtype, gpu):
    layer = Layer("LSTM", 8, 32)
    model, feeds = recurro.compile(layer.model(), device="cuda", precision=precision), layer.feeds(5, 3)
    assert_outputs_match(model.run(feeds), layer.expected(feeds), atol=2 * float(ml_dtypes.finfo(dtype).eps))
    assert f"{np.dtype(dtype).name} on tensor cores" in str(model.explain())


def test_precision_fp32_keeps_a_float16_layer_off_tensor_cores(gpu):
    assert "tensor cores" not in str(check(HALF_GRU, precision="fp32").explain())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("hidden", "batch"), [(96, 40), (333, 3), (512, 20), (1024, 9)])
def test_the_schedules_of_a_gpu_without_clusters_are_right(hidden, batch, dtype, monkeypatch):
    device = engine.open_device(0)
    monkeypatch.setattr(device, "target", replace(device.target, shared_bytes=101376, clusters=()))
    model = check(Layer("LSTM", 24, hidden, dtype=dtype, **MASKED), steps=30, batch=batch)
    assert "cluster" not in str(model.explain())


@pytest.mark.gpu
def test_a_large_batch_of_a_layer_that_does_not_fit_the_chip_has_kernels_for_each_step():
    layer = Layer("LSTM", 16, 2048, dtype="float16")
    model, few = recurro.compile(layer.model(), device="cuda"), layer.feeds(steps=6, batch=3)
    many = model.run({"X": np.tile(few["X"], (1, 70, 1))})
    assert_outputs_match(many, {name: np.tile(y, (70, 1)) for name, y in layer.expected(few).items()})
    assert "kernels for each step" in model.explain().recurrences[0].reason


@pytest.mark.parametrize("shift", [0, 4])
def test_neighbouring_inputs_and_outputs_may_start_at_any_element(shift, gpu):
    draft = Draft()
    first, xs = draft.input(3, 16), draft.input(6, 3, 16, 2)

    def step(carries, current):
        gain, term = (squeeze(part, 2) for part in split(current[0], 2, 2))
        state = pointwise("tanh", carries[0] * gain + term)
        return [state], [stack([state, carries[0]], 2)]

    _, stacks = scan(draft.builder, step, [first], [xs], 6)
    compiled, device = draft.check(stacks, CudaEngine()), engine.open_device(0)
    (expected,) = compiled.executable.run(draft.feeds, {}, [None], None)
    got, stream = np.empty_like(expected), device.own_stream.handle
    with device.current():
        memory = device.reserve(1 << 16)
        places = [memory.handle + 4096 * n + shift for n in range(3)]
        for place, feed in zip(places, draft.feeds, strict=False):
            device.upload(place, feed, stream)
        compiled.executable.run_at(memory.handle + (1 << 15), places, {}, stream)
        device.download(got, places[2], stream)
        device.wait(stream)
    assert compiled.code.count("CALLERS_ALIGNED") > 1
    np.testing.assert_array_equal(got, expected)


@pytest.mark.gpu
def test_a_step_s_tanh_is_exact_to_its_last_bits_at_every_size():
    graph = """g (float[4, 512] first, float[2, 4, 512] xs) => (float[4, 512] last, float[2, 4, 512] ys) {
        last, ys = Scan<num_scan_inputs = 1, body = step (float[4, 512] h, float[4, 512] x)
                => (float[4, 512] next, float[4, 512] y) {
            y = Tanh(h)
            next = Add(y, x)
        }>(first, xs)
    }"""
    sizes = np.concatenate([[0, np.inf, np.nan], np.logspace(-44, 38, 221), np.linspace(0.01, 10, 800)])
    first = np.float32([sizes, -sizes]).reshape(4, 512)
    model = recurro.compile(parse_model(graph), device="cuda")
    got = model.run({"first": first, "xs": np.zeros((2, 4, 512), np.float32)})["ys"][0]
    np.testing.assert_allclose(got, np.tanh(first.astype(np.float64)), rtol=3 * 2**-23)
    assert np.signbit(got[first == 0]).tolist() == [False, True] and model.explain().recurrences
