"""Wide tiles, groups of warps, couriers and inputs that the kernel multiplies are right, and are chosen."""

import pytest

import recurro
from problems.gpu_recurrences import FittedLayer
from recurro.engines.cuda.recurrence.choice import choose_schedule
from support.compare import assert_outputs_match
from support.gpu_emulator import H100
from support.layers import Layer
from support.scan_layers import ScanLayer
from support.schedules import force

MASKED = {"optional": ("B", "sequence_lens", "initial_h"), "attributes": {"direction": "bidirectional"}}
LSTM, ODD_GRU = Layer("LSTM", 24, 56, dtype="float16", **MASKED), Layer("GRU", 13, 44, dtype="float16")
BACKWARD = ScanLayer("lstm_backward", 6, 61, dtype="float16")


def check(layer, wanted, steps, batch, monkeypatch):
    force(monkeypatch, **wanted)
    feeds = layer.feeds(steps, batch)
    shapes = {name: x.shape for name, x in feeds.items()}
    model = recurro.compile(layer.model(), device="cuda", fallback=False, shapes=shapes)
    assert_outputs_match(model.run(feeds), layer.expected(feeds))


@pytest.mark.parametrize(
    ("layer", "wanted", "steps", "batch"),
    [
        (LSTM, {"feeds": True, "exchange": "cluster", "rows": 16, "is_grouped": False}, 6, 13),
        (ODD_GRU, {"feeds": True, "exchange": "grid", "rows": 2, "tiles": 1, "parts": 2}, 10, 3),
        (Layer("LSTM", 8, 104, dtype="float16"), {"blocks": 2, "tiles": 2, "sends_in_bulk": True}, 3, 35),
        (LSTM, {"has_couriers": True, "rows": 4, "tiles": 2, "parts": 4}, 10, 7),
    ],
    ids=["fed-in-place", "fed-from-a-copy", "groups-in-turn", "couriers"],
)
def test_a_forced_schedule_is_right(layer, wanted, steps, batch, gpu, monkeypatch):
    check(layer, wanted, steps, batch, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "wanted"),
    [
        (Layer("GRU", 40, 56, dtype="float16"), {"feeds": True, "exchange": "block", "is_grouped": True}),
        (Layer("LSTM", 128, 128, dtype="float16", **MASKED), {"feeds": True, "sends_in_bulk": True}),
        (Layer("LSTM", 8, 384, dtype="float16"), {"blocks": 6, "tiles": 2, "sends_in_bulk": True}),
        (Layer("GRU", 8, 650, dtype="float16", **MASKED), {"has_couriers": True, "is_grouped": True}),
        (LSTM, {"exchange": "grid", "tiles": 1, "parts": 2, "is_grouped": True, "in_shared": True}),
        (BACKWARD, {"exchange": "cluster", "sections": 4, "rows": 16}),
        (BACKWARD, {"has_couriers": True, "sections": 4, "rows": 4, "tiles": 3}),
    ],
    ids=range(7),
)
def test_a_forced_schedule_is_right_for_more_rows_than_the_gpu_holds(layer, wanted, monkeypatch):
    check(layer, wanted, 20, 1101 if layer is LSTM else 301, monkeypatch)


@pytest.mark.parametrize(
    ("rows", "hidden", "choice"),
    [(1000, 384, "sends_in_bulk"), (4000, 128, "feeds"), (64, 1024, "has_couriers")],
)
def test_the_cost_model_takes_each_where_it_was_measured_to_win(rows, hidden, choice):
    layer = FittedLayer("lstm", "fp16", False, 256, rows, hidden)
    assert getattr(choose_schedule(layer.recurrence(H100), H100, rows, layer.context(H100)), choice)
