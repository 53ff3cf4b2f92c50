"""Every family of schedules computes every kind of step."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import recurro
from recurro.engines.cuda import CudaEngine, recurrence
from recurro.engines.cuda.recurrence.schedule import Residence
from recurro.engines.cuda.recurrence.search import ranked_schedules
from recurro.ops.array import concat, flip, split, where
from recurro.ops.builder import pointwise
from recurro.ops.control import scan
from support.compare import assert_outputs_match
from support.layers import Layer
from support.random_graphs import Draft
from support.scan_layers import ScanLayer

MASKED = {"optional": ("B", "sequence_lens", "initial_h"), "attributes": {"direction": "bidirectional"}}
LINEAR_GRU = {"optional": ("B", "initial_h"), "attributes": {"linear_before_reset": 1}}


def force(monkeypatch, in_l2=False, **wanted):
    """Makes the engine take the best schedule whose fields are as wanted."""

    def choose(*arguments):
        schedules = (schedule for _, schedule in ranked_schedules(*arguments))
        schedule = next(s for s in schedules if wanted.items() <= vars(s).items())
        if in_l2:
            return replace(schedule, residence=tuple(Residence(0, 0) for _ in schedule.residence))
        return schedule

    monkeypatch.setattr(recurrence, "choose_schedule", choose)


def check(layer, steps=5, batch=11, **options):
    feeds = layer.feeds(steps, batch)
    model = recurro.compile(layer.model(), device="cuda", fallback=False, **options)
    assert_outputs_match(model.run(feeds), layer.expected(feeds))
    return model


HALF_LSTM, HALF_GRU = Layer("LSTM", 8, 70, dtype="float16", **MASKED), Layer("GRU", 8, 44, dtype="float16")
CASES = [
    (HALF_LSTM, {"exchange": "block", "rows": 8}),
    (HALF_LSTM, {"exchange": "cluster", "rows": 4, "tiles": 2, "parts": 2}),
    (HALF_LSTM, {"exchange": "grid", "rows": 8, "tiles": 2}),
    (HALF_GRU, {"exchange": "cluster", "rows": 1}),
    (HALF_GRU, {"exchange": "grid", "rows": 2, "parts": 2}),
    (Layer("GRU", 8, 64, dtype="float16", **LINEAR_GRU), {"exchange": "cluster", "rows": 8, "in_l2": True}),
    (Layer("LSTM", 8, 70, **MASKED), {"exchange": "cluster", "rows": 8, "lanes": 4}),
    (Layer("LSTM", 8, 37, fed=("W", "R")), {"exchange": "grid", "rows": 4, "lanes": 16, "tiles": 3}),
    (Layer("GRU", 8, 150, dtype="float64"), {"exchange": "block", "lanes": 32}),
    (Layer("RNN", 8, 33, dtype="float64"), {"exchange": "cluster", "rows": 2}),
    (ScanLayer("projected_lstm", 6, 50, 5), {"exchange": "cluster", "blocks": 4}),
    (ScanLayer("layer_norm_lstm", 6, 21), {"exchange": "cluster", "rows": 4, "tiles": 2}),
    (ScanLayer("gate_norm_lstm", 6, 21), {"exchange": "grid", "rows": 2}),
    (ScanLayer("lstm_backward", 6, 21), {"exchange": "grid"}),
    (ScanLayer("lstm_backward", 6, 21, dtype="float16"), {"exchange": "cluster"}),
    (ScanLayer("ind_rnn", 6, 300), {}),
]


def case_name(value):
    if isinstance(value, dict):
        return "-".join(f"{key}={x}" for key, x in value.items())
    return f"{getattr(value, 'op', None) or value.name}-{value.dtype}"


@pytest.mark.parametrize(("layer", "wanted"), CASES, ids=case_name)
def test_a_forced_schedule_is_right(layer, wanted, gpu, monkeypatch):
    force(monkeypatch, **wanted)
    check(layer)


def test_a_grid_takes_more_rows_than_it_holds_in_turns(gpu, monkeypatch):
    force(monkeypatch, exchange="grid", rows=1, blocks=16, lanes=32)
    check(Layer("RNN", 4, 16), steps=3, batch=20)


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
