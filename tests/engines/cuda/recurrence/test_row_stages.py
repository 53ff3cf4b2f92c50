"""The block that owns a row multiplies it by its own matrix, whose length may be a symbol."""

import numpy as np
import pytest

from recurro.engines.cuda import CudaEngine
from recurro.engines.cuda.recurrence import jobs
from recurro.engines.cuda.recurrence.schedule import slots
from recurro.ir.dims import Symbol
from recurro.ops.array import reduce, transpose
from recurro.ops.builder import pointwise, reshape
from recurro.ops.control import scan
from support.random_graphs import Draft
from support.schedules import force

LENGTH = Symbol("length")


def attend(length, hidden, rows=7, steps=5):
    """Checks a cell whose attention adds its weights up in a state, on rows of several lengths."""
    draft = Draft(sizes={LENGTH: 45})
    memory, weights = draft.input(rows, length, hidden), draft.weights(hidden, hidden, scale=0.2)
    covered = draft.input(rows, length, values=np.zeros((rows, draft.size(length)), np.float32))

    def step(carries, current):
        h, covered = carries
        scores = reshape(reshape(h, (rows, 1, hidden)) @ transpose(memory, (0, 2, 1)), (rows, length))
        shares = pointwise("exp", scores - covered - reduce("max", scores - covered, [1]))
        shares = shares / reduce("add", shares, [1])
        context = reshape(reshape(shares, (rows, 1, length)) @ memory, (rows, hidden))
        h = pointwise("tanh", context @ weights + current[0] + h) * 0.3
        return [h, covered + shares], [h, shares]

    carries = [draft.input(rows, hidden) * 0.3, covered]
    xs, ends = draft.input(steps, rows, hidden), draft.input(rows, values=np.arange(rows) % (steps + 1))
    finals, stacks = scan(draft.builder, step, carries, [xs], steps, lengths=ends)
    return draft.check([*finals, *stacks], CudaEngine())


@pytest.mark.parametrize(
    ("length", "hidden", "wanted"),
    [
        (13, 18, {"exchange": "grid", "rows": 4, "blocks": 3}),
        pytest.param(LENGTH.dim, 24, {"exchange": "cluster", "rows": 2, "owners": 3}, id="symbolic"),
        pytest.param(LENGTH.dim, 64, {"exchange": "grid", "rows": 2, "owners": 4}, marks=pytest.mark.gpu),
        pytest.param(200, 40, {"exchange": "cluster", "rows": 4, "tiles": 2}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_an_attention_is_part_of_the_persistent_kernel(length, hidden, wanted, gpu, monkeypatch):
    force(monkeypatch, **wanted)
    monkeypatch.setattr(jobs, "stepwise_jobs", lambda *_: [])
    (kernel,) = (x for x in attend(length, hidden).kernels if x.kind == "recurrence")
    assert "rows=7" in kernel.shape and not kernel.obstacle


@pytest.mark.gpu
def test_a_memory_longer_than_there_is_room_for_has_kernels_for_each_step(monkeypatch):
    monkeypatch.setattr(slots, "_LEAST_ROOM", 16)
    attend(LENGTH.dim, 24)
