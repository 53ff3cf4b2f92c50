"""Threads change no result, meet at barriers, and survive sharing and forking."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from recurro.engines.cpu.program.kernels import EMITTERS
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.scalar import Buffer, Fold, Load, Position, new_axis
from support.programs import Sketch, call, run

N = Symbol("n").dim
X = np.random.default_rng(0).standard_normal((999, 301)).astype(np.float32)


def row_sums(threads):
    sketch, i, row, column = Sketch(), new_axis("i", 301 * N), new_axis("row", N), new_axis("column", 301)
    x, y, powers = sketch.input(N, 301), sketch.output(N), Buffer(DType.F32, 301 * N)
    sums = Fold("add", (column,), Load(powers, 301 * row.dim + column.dim))
    first = Map((i,), (Store(powers, i.dim, call("exp", Load(x, i.dim))),))
    return sketch.compile(first, Map((row,), (Store(y, row.dim, sums),)), threads=threads)


def test_any_number_of_threads_and_callers_gives_the_same_bits():
    (expected,) = run(row_sums(1), X)
    np.testing.assert_allclose(expected, np.exp(X).sum(1), 1e-5)
    for compiled in map(row_sums, (2, 5)):
        counts = [2, 999, 500, 37] * 20
        with ThreadPoolExecutor(3) as callers:
            results = callers.map(lambda n, compiled=compiled: run(compiled, X[:n])[0], counts)
            for count, result in zip(counts, results, strict=True):
                np.testing.assert_array_equal(result, expected[:count])


def emit_rotation(frame, kernel):
    """Each thread holds its number. In each of 100 rounds it takes its neighbour's, and adds one."""
    code = frame.code
    frame.spread(3, 10**9)
    ring, own = frame.scratch(DType.I64, 3), code.stack(DType.I64, 1)
    code.store(frame.thread, own)
    with code.loop(0, 100):
        code.store(code.load(own, DType.I64), code.at(ring, frame.thread, DType.I64))
        frame.barrier()
        neighbour = code.select((frame.thread + 1).equals(frame.threads), 0, frame.thread + 1)
        code.store(code.load(code.at(ring, neighbour, DType.I64), DType.I64) + 1, own)
        frame.barrier()
        frame.poll()
    output = frame.pointer(kernel.stores[0].buffer)
    code.store(code.load(own, DType.I64), code.at(output, frame.thread, DType.I64))
    code.store(frame.threads, code.at(output, 3, DType.I64))
    return ""


def rotates_on_three_threads(rotation):
    """On a busy machine the team sometimes leaves a task to its caller."""
    for _ in range(200):
        *numbers, threads = run(rotation)[0].tolist()
        if threads == 3:
            return numbers == [101, 102, 100]
        assert numbers[0] == 100
        time.sleep(0.02)
    return False


@pytest.fixture
def rotation(monkeypatch):
    monkeypatch.setitem(EMITTERS, Map, emit_rotation)
    sketch = Sketch()
    return sketch.compile(Map((), (Store(sketch.output(4, dtype=DType.I64), 0, Position(0)),)), threads=3)


def test_threads_meet_at_barriers_whether_workers_are_awake_or_asleep(rotation):
    for pause in (0, 0, 0.05, 0):
        time.sleep(pause)
        assert rotates_on_three_threads(rotation)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_workers_of_its_own(rotation):
    def check():
        assert rotates_on_three_threads(rotation)

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
