"""Programs run their steps in order, with loops, branches, scratch memory and shared constants."""

import os
import signal
import threading

import numpy as np
import pytest

import recurro
from recurro.engines.cpu import CpuEngine
from recurro.errors import InputError
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Branch, Loop, Map, Store
from recurro.lower.scalar import Buffer, Check, Load, Number, Position, new_axis
from recurro.runtime.weights import WeightStore
from support.graphs import parse_model
from support.programs import Sketch, call, run

N = Symbol("n", 0)


def each(buffer, value):
    i = new_axis("i", buffer.size)
    return Map((i,), (Store(buffer, i.dim, value(i.dim)),))


def number(value):
    return Number(value, DType.I64)


def doubling(passes, limit):
    """Doubles x, and adds the counter, while its first element is below the limit."""
    sketch, counter = Sketch(), new_axis("pass", passes)
    x, y = sketch.input(N.dim, dtype=DType.I64), sketch.output(N.dim, dtype=DType.I64)
    twice, more = Buffer(DType.I64, N.dim), Buffer(DType.BOOL, 1)
    test = [each(more, lambda _: call("le", Load(y, 0), number(limit))) for _ in range(2)]
    body = (
        each(twice, lambda i: call("add", Load(y, i), Load(y, i))),
        each(y, lambda i: call("add", Load(twice, i), Position(counter.dim))),
        test[1],
    )
    return sketch.compile(
        each(y, lambda i: Load(x, i)), test[0], Loop(counter, more, body, "loop", "it is a test")
    )


@pytest.mark.parametrize(("first", "passes"), [(1, 5), (30, 2), (101, 0)])
def test_a_loop_stops_at_its_count_or_its_condition(first, passes):
    x = expected = np.arange(first, first + 11)
    for counter in range(passes):
        expected = 2 * expected + counter
    np.testing.assert_array_equal(run(doubling(5, 100), x)[0], expected)


def test_each_step_is_reported_and_profiled():
    compiled = doubling(5, 100)
    assert [report.kind for report in compiled.kernels] == ["map", "map", "loop", "map", "map", "map"]
    assert compiled.kernels[2].note == "it is a test"
    seconds = compiled.executable.profile([np.arange(10_000)], {N: 10_000})
    assert len(seconds) == 6 and min(seconds[0], *seconds[3:5]) > 0
    assert "clock" not in compiled.code


def test_a_signal_handler_can_stop_an_endless_loop():
    def stop(*_):
        raise TimeoutError

    compiled = doubling(1 << 60, np.iinfo(np.int64).max)
    previous = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(TimeoutError):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            run(compiled, np.arange(3))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_branch_runs_one_side_and_a_fault_names_its_own_check():
    sketch = Sketch()
    which, x = sketch.input(dtype=DType.BOOL), sketch.input(3, dtype=DType.I64)
    y = sketch.output(3, dtype=DType.I64)
    then, otherwise = (
        (each(y, lambda i, what=what: Check(Load(x, i), 0, 5, what)),) for what in ("yes", "no")
    )
    compiled = sketch.compile(Branch(which, then, otherwise))
    assert compiled.code.count("void @map") == 3, "the two sides should share one function"
    for flag, what in ((True, "yes"), (False, "no")):
        with pytest.raises(InputError, match=f"^{what}: expected values from 0 to 5, got 6"):
            run(compiled, flag, [4, 5, 6])
        assert run(compiled, flag, [3, 4, 5])[0].tolist() == [3, 4, 5]


def test_scratch_of_symbolic_size_grows_with_the_input():
    sketch = Sketch()
    x, y = sketch.input(N.dim, dtype=DType.I64), sketch.output(N.dim, dtype=DType.I64)
    table = Buffer(DType.I64, 1, "constant", data=np.array([7]))
    a, b = Buffer(DType.I64, N.dim), Buffer(DType.I64, N.dim)
    steps = [
        each(a, lambda i: call("mul", Load(x, i), Load(table, 0))),
        each(b, lambda i: Load(a, N.dim - 1 - i)),
        each(y, lambda i: call("sub", Load(a, i), Load(b, i))),
    ]
    compiled = CpuEngine(1).compile(*sketch.program(*steps))
    for count in (3, 100_000, 0, 50):
        x = np.arange(count)
        np.testing.assert_array_equal(run(compiled, x)[0], 7 * (x - x[::-1]))


def test_equal_constants_are_kept_once_and_aligned():
    weights = WeightStore()
    first, second, other = (weights.keep(np.arange(n, dtype=np.float32)) for n in (9, 9, 10))
    assert first is second and first is not other
    assert first.ctypes.data % 64 == 0 and first.tolist() == list(range(9))


def test_denormals_are_flushed_only_inside_a_call():
    sketch = Sketch()
    x, y = sketch.input(1), sketch.output(1)
    small = np.array([1e-20], np.float32)
    assert run(sketch.compile(each(y, lambda i: call("mul", Load(x, i), Load(x, i)))), small)[0] == 0
    assert (small * small).view(np.int32) > 0


def test_a_long_list_of_steps_is_called_in_parts_that_see_sizes_counters_and_faults(monkeypatch):
    monkeypatch.setattr("recurro.engines.cpu.program.steps._MOST_STEPS", 2)
    graph = """g (float[n, n] x, int64[1] at) => (float[] y) {
        first = Softmax(x)
        last = Loop(three, "", first) <body = b (int64 t, bool on, float[] h) => (bool still, float[] next) {
            still = Identity(on)
            step = Cast <to = 1> (t)
            square = MatMul(h, h)
            scaled = Mul(square, step)
            next = Softmax <axis = 0> (scaled)
        }>
        y = Gather(last, at)
    }"""
    model = parse_model(graph, {"three": 3})
    own, reference = (
        recurro.compile(model, device=x, shapes={"x": ("n", "n")}) for x in ("cpu", "reference")
    )
    for n in (3, 20):
        feeds = {"x": np.random.default_rng(n).random((n, n), np.float32), "at": np.array([2])}
        np.testing.assert_allclose(own.run(feeds)["y"], reference.run(feeds)["y"], rtol=1e-5)
    ((segment, _),) = own.core.runner.engine_segments()
    assert segment.cache.latest.compiled.code.count("define internal void @steps_from") > 2
    with pytest.raises(InputError, match="got 20"):
        own.run(feeds | {"at": np.array([20])})


@pytest.mark.parametrize("linker", ["own", "llvm"])
def test_a_program_in_many_pieces_calls_the_kernels_of_earlier_ones(linker, monkeypatch):
    monkeypatch.setattr("recurro.engines.cpu.llvm.assembler.Assembler._least_lines", 1)
    if linker == "llvm":
        monkeypatch.setattr("recurro.runtime.loader.is_x86_64_elf", lambda _: False)
    model = parse_model("""g (float[5, 5] x) => (float[5, 5] y) {
        a = MatMul(x, x)
        b = Softmax(a)
        c = MatMul(b, b)
        d = Softmax(c)
        y = Log(d)
    }""")
    feeds = {"x": np.random.default_rng(0).random((5, 5), np.float32)}
    own, reference = (recurro.compile(model, device=x) for x in ("cpu", "reference"))
    np.testing.assert_allclose(own.run(feeds)["y"], reference.run(feeds)["y"], rtol=1e-5)
    ((segment, _),) = own.core.runner.engine_segments()
    assert len(segment.cache.latest.compiled.image().program.objects) > 3
