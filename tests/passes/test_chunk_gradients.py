"""The gradients of a `ChunkScan` are those of the loop that it stands for, and it saves few states."""

import numpy as np
import pytest

from recurro.engines.reference import ReferenceEngine
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.passes.differentiate import chunk_scans
from support import chunked
from support.chunked import Training, drawn, widths
from support.random_graphs import engine_for

GATED_DELTA = widths(6, 5, gate="head", delta="head")


def products(graph):
    return sum(node.op == p.Matmul.name for node in graph.walk())


@pytest.fixture
def short_intervals(monkeypatch):
    monkeypatch.setattr(chunk_scans, "_INTERVAL", 8)
    monkeypatch.setattr(chunk_scans, "_MOST_BYTES", 0)


@pytest.mark.parametrize(
    "form",
    [
        {"gate": "head", "delta": "head", "logs": True},
        {"gate": "channel", "value_gate": True},
        {"gate": "channel", "delta": "head", "logs": True},
        {"gate": "head", "delta": "channel"},
    ],
    ids=str,
)
def test_the_gradients_are_the_loops(form):
    Training(7, (2,), widths(6, 5, **form), 4).check(ReferenceEngine())


def test_a_processor_saves_a_state_for_each_interval_of_a_long_sequence(short_intervals, native_device):
    training = Training(19, (2,), widths(6, 5, delta="head"), 4)
    assert [tuple(map(training.guards.hint, x.shape)) for x in training.halves.saved] == [(3, 2, 6, 5)]
    training.check(engine_for(native_device))


def test_a_gpu_saves_states_and_inverses_as_they_are_rounded():
    training = Training(19, (2,), GATED_DELTA, 8, DType.BF16, for_gpu=True)
    assert [x.dtype for x in training.halves.saved] == [DType.BF16] * 2
    backward = list(training.graphs[1].walk())
    assert all(x.dtype is DType.BF16 for node in backward if node.op == p.Matmul.name for x in node.operands)
    assert not any(node.op == p.Inverse.name for node in backward)
    training.check(ReferenceEngine(), 1e-2)


@pytest.mark.parametrize(("options", "count"), [({}, 9), ({"seeded": (0,)}, 2), ({"wrt": [1]}, 3)], ids=str)
def test_gradients_that_nothing_asks_for_cost_no_products(options, count):
    training = Training(7, (2,), widths(6, 5), 4, **options)
    assert products(training.graphs[1]) == count
    training.check(ReferenceEngine())


@pytest.mark.parametrize("gate", ["head", "channel"])
def test_the_gradients_of_tiny_gates_stay_tiny(monkeypatch, gate):
    """Those of their logarithms come from a running sum, in which large shares must not cancel."""

    def with_tiny_gates(*arguments):
        first, x = drawn(*arguments)
        return first, x | {"g": np.full_like(x["g"], -80)}

    monkeypatch.setattr(chunked, "drawn", with_tiny_gates)
    training = Training(7, (2,), widths(6, 5, gate=gate, logs=True), 4, wrt=[4])
    (gradient,) = training.check(ReferenceEngine())
    assert 1e-37 < np.abs(gradient).max() < 1e-32
