"""However many threads share a kernel, each element of its result is stored by exactly one of them."""

import ctypes

import numpy as np
import pytest

import recurro
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.program.steps import StepsEmitter
from recurro.ir.dtype import DType
from support.graphs import parse_model

THREADS = 16
UNTOUCHED = np.float32(12345)


@pytest.fixture
def stores_of(monkeypatch, set_costs):
    """Counts the threads that store each element of y, by letting only one do its part in each call."""
    place = (ctypes.c_int64 * 2)()

    def one_part(self, task, arguments, *_, **__):
        code = self.code
        address = code.at(code.constant(0, None), ctypes.addressof(place))
        code.call_void(task, arguments, *(code.load(code.at(address, 8 * n), DType.I64) for n in (0, 1)))

    monkeypatch.setattr(StepsEmitter, "_spread", one_part)
    monkeypatch.setattr("recurro.api.model._is_small", lambda out: False)
    monkeypatch.setattr(Frame, "meet", lambda *_: None)
    set_costs(cycles_per_thread=1, patient_cycles=0)

    def count(model, feeds, threads):
        place[:] = 0, 1
        counts = np.zeros(model.run(feeds)["y"].shape, int)
        for thread in range(threads):
            place[:] = thread, threads
            out = np.full(counts.shape, UNTOUCHED)
            model.run(feeds, out={"y": out})
            counts += out != UNTOUCHED
        return counts

    return count


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32) / 8


def gru(batch, hidden, direction="forward"):
    groups = 2 if direction == "bidirectional" else 1
    weights = {"w": normal(groups, 3 * hidden, 8), "r": normal(groups, 3 * hidden, hidden)}
    return f'y = GRU <direction = "{direction}"> (x, w, r)', weights, {"x": normal(4, batch, 8)}


KERNELS = {
    "recurrence of odd rows": gru(37, 24),
    "recurrence of a few rows": gru(17, 9, "bidirectional"),
    "recurrence of odd units": gru(1, 203),
    "recurrence of odd rows and units": gru(3, 201),
    "product of odd rows": ("y = MatMul(x, w)", {"w": normal(9, 16)}, {"x": normal(101, 9)}),
    "product of odd units": ("y = MatMul(x, w)", {"w": normal(300, 97)}, {"x": normal(12, 300)}),
    "transposed product": (
        "p = MatMul(x, w) y = Transpose(p)",
        {"w": normal(300, 99)},
        {"x": normal(12, 300)},
    ),
    "batch of products": ("y = MatMul(x, w)", {"w": normal(3, 300, 49)}, {"x": normal(3, 6, 300)}),
    "deep product": ("y = Gemm <transA = 1> (x, z)", {}, {"x": normal(600, 33), "z": normal(600, 75)}),
    "map": ("y = Tanh(x)", {}, {"x": normal(99)}),
    "transposing map": ("y = Transpose(x)", {}, {"x": normal(43, 35)}),
    "fold": ("y = ReduceSum <keepdims = 0> (x, first)", {"first": [0]}, {"x": normal(50, 259)}),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_one_thread_stores_each_element(name, symbolic, stores_of):
    body, weights, feeds = KERNELS[name]
    proto = parse_model(
        f"g ({', '.join(f'float[] {x}' for x in feeds)}) => (float[] y) {{ {body} }}", weights
    )
    free = 1 if "recurrence" in name else 0
    shapes = {
        x: tuple("n" if axis == free else n for axis, n in enumerate(y.shape)) for x, y in feeds.items()
    }
    model = recurro.compile(proto, threads=THREADS, shapes=shapes if symbolic else None)
    for threads in range(2, THREADS + 1):
        assert (stores_of(model, feeds, threads) == 1).all(), threads
