"""Calls on a GPU are right however late their streams run, and whenever those are destroyed."""

import contextlib
import ctypes
import gc
import sys
import types
import weakref

import numpy as np
import pytest

import recurro
from recurro.compiler.transfers import copied
from support import counters
from support.graphs import parse_model
from support.interrupting import at_every_place, in_another_thread

fakes = pytest.importorskip("support.fake_driver")
memory_of = pytest.importorskip("recurro.runtime.cuda.memory.allocations").memory_of
Graphs = pytest.importorskip("recurro.runtime.cuda.graphs").Graphs
ONES = np.ones(4, np.float32)


@pytest.fixture
def fake(emulator, monkeypatch):
    yield fakes.FakeDriver(emulator, monkeypatch)
    # What dies later must not reach the real driver.
    for device in fakes.real._devices.values():
        device.current = device.trim = contextlib.nullcontext
        memory_of(device).reclaim = lambda wait: None


def addition(device="cuda"):
    graph = "g (float[4] a, float[4] b) => (float[4] y) { y = Add(a, b) }"
    return recurro.compile(parse_model(graph), device=device)


def by_model(a, b, stream):
    return addition().run({"a": a, "b": b}, stream=stream)["y"].to_host


def by_graph(a, b, stream):
    graph, y = recurro.Graph(), fakes.Foreign(a._fake, 0 * ONES)
    graph.output(graph.add(graph.tensor(uid=1, dims=(4,)), graph.tensor(uid=2, dims=(4,))), uid=3)
    built = graph.build(device="cuda")
    built.execute({1: a, 2: b, 3: y}, stream=stream)
    return lambda: built.synchronize() or y.memory


@pytest.fixture
def kept(monkeypatch):
    """A model that dies waits for the GPU, which would hide a race."""
    models, compile = [], recurro.compile
    monkeypatch.setattr(recurro, "compile", lambda *a, **k: models.append(compile(*a, **k)) or models[-1])
    yield
    models.clear()


@pytest.mark.parametrize("call", [by_model, by_graph])
def test_a_pinned_input_is_read_before_the_call_returns(fake, kept, call):
    b = fake.pinned(2 * ONES)
    read = call(fakes.Foreign(fake, ONES), b, fake.new_stream())
    b[:] = -1
    np.testing.assert_array_equal(read(), 3 * ONES)


def test_a_pageable_input_waits_for_nothing(fake, kept):
    b, stream, earlier = 2 * ONES, fake.new_stream(), []
    model = addition()
    fake.queue(stream, lambda: earlier.append("done"))
    y = model.run({"a": fakes.Foreign(fake, ONES), "b": b}, stream=stream)["y"]
    b[:] = -1
    assert not earlier
    np.testing.assert_array_equal(y.to_host(), 3 * ONES)


@pytest.mark.parametrize("count", [1, 3], ids=["as it is", "padded"])
def test_streams_and_pools_read_pinned_frames_at_once(fake, count):
    graph = (
        "g (float[4] a, float[4] b, float[4] h) => (float[4] y, float[4] n) { y = Add(a, b) n = Add(h, y) }"
    )
    model, b = recurro.compile(parse_model(graph), device="cuda"), fake.pinned(np.zeros((count, 4), "f"))
    stream, pool = model.stream({"n": "h"}), model.pool(4, {"n": "h"})
    ids, a = [pool.open() for _ in b], fakes.Foreign(fake, b)
    for push in (
        lambda: stream.push({"a": fakes.Foreign(fake, b[0] * 0), "b": b[0]}),
        lambda: stream.push_many({"a": a, "b": b}),
        lambda: pool.push(ids, {"a": a, "b": b}),
    ):
        for _ in range(2):
            b[:] = 1
            push()
            b[:] = 100
    np.testing.assert_array_equal(
        [stream.state["h"], pool.state(ids[-1])["h"]], [(2 + 2 * count) * ONES, 2 * ONES]
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_managed_memory_is_read_after_its_library_s_work_and_before_the_call_returns(fake, device):
    model, stream = addition(device), fake.new_stream()
    b = fakes.Foreign(fake, 0 * ONES, stream=stream, managed=True)
    a = ONES if device == "cpu" else fakes.Foreign(fake, ONES)
    model.prepare({"a": ONES, "b": ONES})
    fake.queue(stream, lambda: b.memory.fill(2))
    y = model.run({"a": a, "b": b})["y"]
    assert b.memory[0] == 2
    b.memory.fill(-1)
    np.testing.assert_array_equal(y if device == "cpu" else y.to_host(), 3 * ONES)


def test_an_array_outlives_its_stream(fake):
    model, first, a = addition(), fake.new_stream(), fakes.Foreign(fake, ONES)
    outputs = [model.run({"a": a, "b": a}, stream=first)["y"] for _ in range(3)]
    fake.cuStreamDestroy(first)
    np.testing.assert_array_equal(outputs[0].to_host(), 2 * ONES)
    assert outputs[1].__cuda_array_interface__["stream"] == 1
    second = fake.new_stream()
    assert second == first
    np.testing.assert_array_equal(
        model.run({"a": a, "b": outputs[2]}, stream=second)["y"].to_host(), 3 * ONES
    )
    fake.cuStreamDestroy(second)
    del outputs, model
    gc.collect()
    addition().prepare({"a": ONES, "b": ONES})
    gc.collect()
    assert not fake.taken


@pytest.mark.parametrize("is_destroyed", [False, True])
def test_memory_is_not_freed_while_a_consumer_may_read_it(fake, is_destroyed):
    model, a, seen = addition(), fakes.Foreign(fake, ONES), []
    worker, consumer = fake.new_stream(), fake.new_stream()
    for _ in range(12):
        y = model.run({"a": a, "b": a}, stream=worker)["y"]
        y.__dlpack__(stream=consumer)
        fake.queue(consumer, lambda at=y.address: seen.append(ctypes.c_float.from_address(at).value))
        del y
        fake.finish(worker)
        if is_destroyed:
            fake.cuStreamDestroy(consumer)
            consumer = fake.new_stream()
    assert not seen if is_destroyed else len(fake.taken) <= 4
    fake.finish_all()
    assert seen == [2] * 12


@pytest.mark.parametrize("room", [1 << 40, 1024], ids=["plenty", "little"])
def test_a_new_stream_for_each_call_holds_bounded_memory(fake, room, monkeypatch):
    monkeypatch.setattr("recurro.runtime.cuda.memory.allocations._MOST_WAITING_BLOCKS", 100)
    model, a, fake.room = addition(), fakes.Foreign(fake, ONES), room
    for _ in range(300):
        y = model.run({"a": a, "b": a}, stream=(stream := fake.new_stream()))["y"]
        fake.cuStreamDestroy(stream)
        np.testing.assert_array_equal(y.to_host(), 2 * ONES)
        assert len(fake.taken) < 110


def test_the_second_gpu_is_used_while_the_first_is_current(fake):
    fake.cuCtxSetCurrent(first := fake.cuDevicePrimaryCtxRetain(0)[1])
    model, a = addition("cuda:1"), fakes.Foreign(fake, 0 * ONES, gpu=1)
    fake.queue(1, lambda: a.memory.fill(1), gpu=1)
    y = model.run({"a": a, "b": a}, stream=fake.new_stream(1))["y"]
    assert (y.__dlpack_device__(), y.to_host().tolist(), fake.thread.context) == ((2, 1), [2] * 4, first)
    with pytest.raises(recurro.InputError, match="arrays on cuda:1, got one on cuda:0"):
        model.run({"a": a, "b": fakes.Foreign(fake, ONES)})
    with pytest.raises(recurro.InputError, match="stream: expected one of cuda:1, got one of cuda:0"):
        model.run({"a": a, "b": a}, stream=fake.new_stream(0))


def test_a_torch_tensor_is_shared_with_its_own_gpu_current(fake, monkeypatch):
    current = [0]

    class Tensor(fakes.Foreign):
        def __dlpack__(self, *, stream):
            if self._gpu != current[-1]:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return super().__dlpack__()

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    cuda = types.SimpleNamespace(current_device=lambda: current[-1], device=device)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=fakes.Foreign, cuda=cuda))
    a = Tensor(fake, ONES, gpu=1)
    assert addition("cuda:1").run({"a": a, "b": a})["y"].to_host().tolist() == [2] * 4
    assert current == [0]


def test_a_fault_in_frames_on_the_gpu_is_raised_at_once_and_leaves_every_state(fake):
    graph = """g (int64[1] token, float[1] total) => (float[1] y, float[1] next) {
        y = Gather(table, token)
        next = Add(total, y)
    }"""
    model = recurro.compile(parse_model(graph, {"table": np.float32([1, 2])}), device="cuda")
    stream, pool = model.stream({"next": "total"}), model.pool(1, {"next": "total"})
    id = pool.open()
    for push in (
        lambda token: stream.push({"token": fakes.Foreign(fake, [token])}),
        lambda token: stream.push_many({"token": fakes.Foreign(fake, [[token]])}),
        lambda token: pool.push([id], {"token": fakes.Foreign(fake, [[token]])}),
    ):
        push(1)
        with pytest.raises(recurro.InputError, match="got 7"):
            push(7)
    assert (stream.state["total"], pool.state(id)["total"]) == (4, 2)


def test_a_caller_s_graph_keeps_the_weights_of_a_model_that_is_gone(fake):
    weights = np.arange(4096, dtype=np.float32)
    graph = "g (float[4096] x) => (float[4096] y) { y = Add(x, w) }"
    model, stream = recurro.compile(parse_model(graph, {"w": weights}), device="cuda"), fake.new_stream()
    x, y = (fakes.Foreign(fake, weights) for _ in range(2))
    model.prepare({"x": weights})
    constant = weakref.ref(model.core.runner.executables()[0]._constants[0])
    fake.cuStreamBeginCapture(stream, None)
    model.run({"x": x}, out={"y": y}, stream=stream)
    _, captured = fake.cuStreamEndCapture(stream)
    del model
    gc.collect()
    fake.cuGraphLaunch(captured, stream)
    fake.finish(stream)
    assert constant() is not None
    np.testing.assert_array_equal(y.memory, 2 * weights)
    fake.cuGraphDestroy(captured)
    addition().prepare({"a": ONES, "b": ONES})
    gc.collect()
    assert constant() is None


@pytest.mark.parametrize("kind", ["stream", "pool"])
def test_an_interrupt_on_the_gpu_changes_no_state_leaks_no_memory_and_restores_the_context(fake, kind):
    model, held, frames = counters.compiled("cuda"), types.SimpleNamespace(), counters.frames_after(1, 1)
    stream, pool = (
        make(counters.PAIRS, context=counters.CONTEXT)
        for make in (model.stream, lambda *a, **k: model.pool(1, *a, **k))
    )
    held.id, x, mode = pool.open(), fakes.Foreign(fake, frames), fake.thread.mode

    def prepare():
        stream.state = counters.state_after(1)
        pool.close(held.id)
        held.id = pool.open(counters.state_after(1))
        return lambda: stream.push_many({"x": x}) if kind == "stream" else pool.push([held.id], {"x": x})

    def push_and_read():
        y = push()["y"].to_host()[0]
        return y, stream.state if kind == "stream" else pool.state(held.id)

    def memory_at_rest():
        for _ in range(3):
            prepare()()
            model.synchronize()
        with (device := fakes.real.open_device(0)).current():
            memory_of(device).reclaim(device.drain)
        return len(fake.taken)

    push, taken = prepare(), memory_at_rest()
    gc.disable()
    try:
        for place in at_every_place(prepare, step=29, opaque=fakes.__file__):
            assert (fake.thread.context, fake.thread.mode) == (0, mode), place
            want = counters.output_after(2), counters.state_after(2)
            np.testing.assert_equal(in_another_thread(push_and_read), want, place)
    finally:
        gc.enable()
    gc.collect()
    assert memory_at_rest() == taken


def test_large_scratch_is_kept_only_when_calls_recur(fake, monkeypatch):
    clock = types.SimpleNamespace(monotonic=iter([0, 100, 101]).__next__)
    monkeypatch.setattr("recurro.runtime.cuda.executable.time", clock)
    monkeypatch.setattr("recurro.runtime.cuda.executable._LARGE_SCRATCH_BYTES", 16)
    model, stream, kept = addition(), fake.new_stream(), []
    for _ in range(3):
        assert model.run({"a": ONES, "b": ONES}, stream=stream)["y"].tolist() == [2] * 4
        kept.append(fake.most_kept > 0)
    assert kept == [False, False, True]


def test_calls_of_known_sizes_work_out_nothing_again_and_follow_their_addresses(fake, monkeypatch):
    graph = "g (float[N] a, float[N] b) => (float[N] y, float[N] z) { y = Add(a, b) z = Mul(a, b) }"
    model = recurro.compile(parse_model(graph), device="cuda", shapes={"a": ["N"], "b": ["N"]})
    feeds = [{name: copied(np.full(4 + n % 2, n, "f"), 0, None) for name in "ab"} for n in range(6)]
    results = [model.run(x) for x in feeds[:2]]
    monkeypatch.setattr("recurro.runtime.cuda.executable.GpuCall", None)
    results += [model.run(x) for x in feeds[2:]]
    for n, got in enumerate(results):
        assert [x.to_host().tolist() for x in got.values()] == [[x] * (4 + n % 2) for x in (2 * n, n * n)]
    with pytest.raises(recurro.InputError, match="dtype"):
        model.run(feeds[0] | {"b": copied(np.ones(4, np.int32), 0, None)})


def chain():
    """A model of three launches, whose ports end in bytes that fill no word."""
    graph = """g (float[3, 5] x, uint8[7] k) => (float[3, 5] y, uint8[7] l) {
        a = Softmax<axis = 0>(x)  b = Softmax<axis = 1>(a)  y = Softmax<axis = 0>(b)  l = Add(k, k)
    }"""
    return [recurro.compile(parse_model(graph), device=device) for device in ("cuda", "reference")]


def test_arrays_that_move_share_one_graph(fake, monkeypatch):
    (model, reference), rng, recorded, record = (
        chain(),
        np.random.default_rng(0),
        [],
        fakes.real.Device.record,
    )
    monkeypatch.setattr(fakes.real.Device, "record", lambda *x: recorded.append(1) or record(*x))
    x, k = rng.standard_normal((12, 3, 5), np.float32), rng.integers(100, size=(12, 7), dtype=np.uint8)
    xs, ks = copied(x, 0, None), copied(k, 0, None)
    # The last calls mix arrays on the host with those on the GPU.
    results = [model.run({"x": xs.row(n), "k": ks.row(n) if n < 10 else k[n]}) for n in range(12)]
    for n, got in enumerate(results):
        want = reference.run({"x": x[n], "k": k[n]})
        np.testing.assert_allclose(got["y"].to_host(), want["y"], rtol=1e-5)
        np.testing.assert_array_equal(got["l"].to_host(), want["l"])
    assert 1 <= len(recorded) <= 2


def test_a_dropped_result_serves_the_next_call_unless_another_stream_may_read_it(fake):
    model, a, consumer, seen = addition(), copied(ONES, 0, None), fake.new_stream(), []
    addresses = [model.run({"a": a, "b": a})["y"].address for _ in range(3)]
    assert len(set(addresses)) == 1
    y = model.run({"a": a, "b": a})["y"]
    y.__dlpack__(stream=consumer)
    fake.queue(consumer, lambda at=y.address: seen.append(ctypes.c_float.from_address(at).value))
    del y
    kept = model.run({"a": a, "b": copied(4 * ONES, 0, None)})["y"]
    np.testing.assert_array_equal(kept.to_host(), 5 * ONES)
    fake.finish_all()
    assert seen == [2]


def test_recycled_memory_is_given_up_when_the_gpu_is_full(fake):
    fake.room = 6000
    for size in (1000, 900, 1100):
        assert copied(np.ones(size, np.float32), 0, None).to_host().sum() == size


def test_repeated_executions_still_refuse_buffers_that_overlap_or_have_another_shape(fake):
    graph, memory = recurro.Graph(), copied(np.arange(12, dtype=np.float32).reshape(3, 4), 0, None)
    graph.output(graph.add(graph.tensor(uid=1, dims=(4,)), graph.tensor(uid=2, dims=(4,))), uid=3)
    built, (a, b, y) = graph.build(device="cuda"), map(memory.row, range(3))
    for first in (a, b):
        built.execute({1: first, 2: b, 3: y})
    assert y.to_host().tolist() == [8, 10, 12, 14]
    with pytest.raises(recurro.InputError, match="overlaps"):
        built.execute({1: a, 2: b, 3: memory.part(24, a._dtype, (4,))})
    with pytest.raises(recurro.InputError, match="expected a buffer of shape"):
        built.execute({1: a, 2: b, 3: memory.part(32, a._dtype, (3,))})


def test_work_that_recurs_only_by_chance_soon_stops_being_recorded():
    recorded, keys = [], np.random.default_rng(0).integers(100, size=2000)
    graphs = Graphs(types.SimpleNamespace(record=lambda work: recorded.append(work) or work))
    for key in keys:
        graphs.launch(key, abs, 0)
    assert len(recorded) < 40
    assert [graphs.launch("steady", abs, 0) for _ in range(10)][-1]
