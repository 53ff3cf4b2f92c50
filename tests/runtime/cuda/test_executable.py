"""A model can be shared by streams and threads, and survives what goes wrong on the GPU."""

import functools
import gc
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.layers import Layer

torch = pytest.importorskip("torch")
Device = pytest.importorskip("recurro.runtime.cuda.driver.device").Device
open_device = pytest.importorskip("recurro.runtime.cuda.driver.device").open_device
pytestmark = pytest.mark.gpu

#: About 50 ms, which is long enough for the host to queue everything that follows.
DELAY_CYCLES = 100_000_000


def negation():
    return recurro.compile(parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"), device="cuda")


def addition(device="cuda"):
    graph = "g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"
    return recurro.compile(parse_model(graph), device=device)


def test_inputs_and_outputs_are_ordered_across_streams():
    model, x = negation(), torch.zeros(1000, device="cuda")
    model.prepare({"x": x})
    producer, worker, consumer = (torch.cuda.Stream() for _ in range(3))
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(DELAY_CYCLES)
        x.fill_(2)
        y = model.run({"x": x}, stream=worker)["y"]
    with torch.cuda.stream(consumer):
        assert torch.from_dlpack(y).cpu().tolist() == [-2] * 1000


def test_an_input_outlives_the_caller_s_reference_to_it():
    model, worker = negation(), torch.cuda.Stream()
    model.prepare({"x": torch.zeros(1000, device="cuda")})
    with torch.cuda.stream(worker):
        torch.cuda._sleep(DELAY_CYCLES)
    y = model.run({"x": torch.full((1000,), 2.0, device="cuda")}, stream=worker)["y"]
    torch.full((1000,), 7.0, device="cuda")
    assert y.to_host().tolist() == [-2] * 1000


def test_whole_gpu_recurrences_on_two_streams_neither_hang_nor_mix():
    layers = [Layer("LSTM", 16, 1024, dtype="float16", seed=seed) for seed in (0, 1)]
    calls = []
    for layer in layers:
        model, feeds = recurro.compile(layer.model(), device="cuda"), layer.feeds(steps=40, batch=2)
        calls.append((model, {"X": torch.from_numpy(feeds["X"]).cuda()}, torch.cuda.Stream()))
        model.prepare(feeds)
        assert "meet in L2" in str(model.explain())
    results = [[model.run(feeds, stream=stream) for model, feeds, stream in calls] for _ in range(20)]
    for n, layer in enumerate(layers):
        calls[n][0].synchronize()
        want = layer.expected(layer.feeds(steps=40, batch=2))
        for outputs in results:
            assert_outputs_match({name: y.to_host() for name, y in outputs[n].items()}, want)


def test_another_process_on_the_gpu_changes_nothing():
    layer = Layer("LSTM", 16, 1024, dtype="float16")
    model, feeds = recurro.compile(layer.model(), device="cuda"), layer.feeds(steps=200, batch=2)
    want = model.run(feeds)
    program = "import torch\nx = torch.ones(4096, 4096).cuda()\nprint(flush=True)\nwhile True: x @ x"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            for _ in range(20):
                assert_outputs_match(model.run(feeds), want, atol=0, rtol=0)
        finally:
            other.kill()


@pytest.mark.parametrize("size", [8, 1 << 19], ids=["small frames", "large, in place"])
def test_calls_on_gpu_arrays_are_replayed_as_one_graph(size, monkeypatch):
    gc.collect()  # An old array that is freed between two calls moves the arena, which takes a new graph.
    torch.cuda.synchronize()
    body = "".join(f"y{n} = Softmax(x{n}) x{n + 1} = Add(x{n}, y{n}) " for n in range(9))
    graph = f"g (float[{size // 8}, 8] x0) => (float[{size // 8}, 8] x9) {{ {body} }}"
    model, launches = recurro.compile(parse_model(graph), device="cuda"), []
    launch = Device.launch
    monkeypatch.setattr(Device, "launch", lambda *arguments: launches.append(launch(*arguments)))
    frames = torch.randn(8, size // 8, 8, device="cuda")
    x, y = torch.empty_like(frames[0]), torch.empty_like(frames[0])
    for n, want in enumerate(frames):
        launches.clear()
        model.run({"x0": want if size == 8 else x.copy_(want)}, out={"x9": y})
        torch.testing.assert_close(y, functools.reduce(lambda x, _: x + x.softmax(1), range(9), want))
        assert (len(launches) > 1) == (n < 2 + (size == 8))


def test_threads_share_a_model_and_each_gets_its_own_faults():
    layer = Layer("GRU", 8, 40, optional=("B", "sequence_lens"))
    model = recurro.compile(layer.model(), device="cuda")

    def work(seed):
        feeds = layer.feeds(steps=6, batch=3, seed=seed)
        if seed % 3 == 0:
            with pytest.raises(recurro.InputError, match=f"got {seed + 7}"):
                model.run(feeds | {"sequence_lens": np.array([1, seed + 7, 1], np.int32)})
        assert_outputs_match(model.run(feeds), layer.expected(feeds))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(90)))


def test_a_tensor_over_4_gib_is_right_to_its_end():
    model = recurro.compile(parse_model("g (int8[N] x) => (int8[N] y) { y = Neg(x) }"), device="cuda")
    x = torch.ones(2**32 + 5, dtype=torch.int8, device="cuda")
    x[-1] = 3
    y = torch.from_dlpack(model.run({"x": x})["y"])
    assert y[-1].item() == -3 and y[:-1].max().item() == y[:-1].min().item() == -1


def test_running_out_of_memory_is_a_device_error_and_the_model_works_afterwards():
    graph = "g (float[N, 1] a, float[1, M] b) => (float[N, M] y) { y = Add(a, b) }"
    model = recurro.compile(parse_model(graph), device="cuda")

    def run(size):
        return model.run({"a": torch.ones(size, 1, device="cuda"), "b": torch.ones(1, size, device="cuda")})

    with pytest.raises(recurro.DeviceError, match="out of memory"):
        run(500_000)
    assert run(2)["y"].to_host().tolist() == [[2, 2], [2, 2]]


def test_an_operand_at_an_odd_address_goes_to_the_library():
    weights = np.random.default_rng(0).integers(-2, 3, (256, 256)).astype(np.float16)
    graph = "g (float16[512, 256] x) => (float16[512, 256] y) { y = MatMul(x, w) }"
    model = recurro.compile(parse_model(graph, {"w": weights}), device="cuda")
    x = torch.randint(-2, 3, (512 * 256 + 1,), device="cuda").half()[1:].view(512, 256)
    np.testing.assert_array_equal(model.run({"x": x})["y"].to_host(), x.cpu().numpy() @ weights)


def test_a_captured_call_without_out_is_an_input_error():
    model, x = negation(), torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(recurro.InputError, match="out="):
            model.run({"x": x}, stream=torch.cuda.current_stream())


@pytest.mark.parametrize("wrap", [torch.Tensor.numpy, torch.Tensor.detach], ids=["NumPy", "DLPack"])
def test_a_pinned_input_is_read_before_the_call_returns(wrap):
    model = addition()
    a, b = torch.zeros(1 << 16, device="cuda"), wrap(torch.zeros(1 << 16).pin_memory())
    for frame in range(4):
        b[:] = frame
        torch.cuda._sleep(DELAY_CYCLES)
        y = model.run({"a": a, "b": b}, stream=torch.cuda.current_stream())["y"]
        b[:] = -1
        assert set(y.to_host().tolist()) == {frame}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_managed_memory_is_read_after_its_library_s_work(device):
    cupy = pytest.importorskip("cupy")
    model, stream = addition(device), cupy.cuda.Stream(non_blocking=True)
    b = cupy.ndarray(1 << 16, "float32", cupy.cuda.malloc_managed(4 << 16))
    a = torch.zeros(1 << 16, device=device)
    for frame in range(4):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)), stream:
            torch.cuda._sleep(DELAY_CYCLES)
            b.fill(frame)
            y = model.run({"a": a, "b": b})["y"]
            b.fill(-1)
        assert set(torch.from_dlpack(y).tolist()) == {frame}


def test_an_array_outlives_the_streams_that_made_and_read_it():
    cupy = pytest.importorskip("cupy")
    model, x, totals = negation(), cupy.ones(1000, "float32"), []
    for _ in range(600):
        y = model.run({"x": x}, stream=cupy.cuda.Stream(non_blocking=True))["y"]
        with cupy.cuda.Stream(non_blocking=True):
            totals.append(cupy.from_dlpack(y).sum())
        assert y.to_host().sum() == -1000
    model.synchronize()
    assert {float(total) for total in totals} == {-1000}


def test_draining_waits_for_every_stream_and_spoils_no_capture():
    device, side, x = open_device(0), torch.cuda.Stream(), torch.zeros(4, device="cuda")
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY_CYCLES)
    with device.current():
        device.drain()
    assert side.query()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), device.current():
        x += 1
        device.drain()
    graph.replay()
    assert x.tolist() == [1] * 4


def test_a_captured_graph_keeps_the_weights_of_a_model_that_is_gone():
    weights = np.arange(1 << 20, dtype=np.float32)
    text = "g (float[1048576] x) => (float[1048576] y) { y = Add(x, w) }"
    model = recurro.compile(parse_model(text, {"w": weights}), device="cuda")
    x, y = torch.zeros(2, 1 << 20, device="cuda")
    model.prepare({"x": x})
    constant = weakref.ref(model.core.runner.executables()[0]._constants[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model.run({"x": x}, out={"y": y}, stream=torch.cuda.current_stream())
    del model
    gc.collect()
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), weights)
    assert constant() is not None
    del graph
    device = open_device(0)
    for _ in range(500):  # The driver tells of the graph's end from a thread of its own.
        with device.current():
            device.trim()
        time.sleep(0.01 * (constant() is not None))
    assert constant() is None


def test_the_scratch_of_one_huge_call_goes_back_to_the_driver():
    def reserved():
        """The bytes of recurro's own pools, since other processes may share the GPU."""
        which = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return sum(int(driver.cuMemPoolGetAttribute(x, which)[1]) for x in (device._pool, device._rare_pool))

    driver, device = pytest.importorskip("cuda.bindings.driver"), open_device(0)
    model = recurro.compile(parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"), device="cuda")
    x = np.ones(1 << 26, np.float32)
    with device.current():
        device.wait_for_all()
        device.trim()
    before = reserved()
    assert model.run({"x": x})["y"][-1] == -1
    assert reserved() - before < x.nbytes / 2
    model.run({"x": x})
    assert reserved() >= 2 * x.nbytes
