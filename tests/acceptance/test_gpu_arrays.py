"""GPU arrays go in and come out without a wait, so a call can be captured in a CUDA graph."""

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match
from support.layers import Layer

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def on_gpu(arrays):
    return {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}


def on_host(arrays):
    return {name: torch.from_dlpack(array).cpu().numpy() for name, array in arrays.items()}


def test_gpu_arrays_in_give_gpu_arrays_out():
    layer = Layer("LSTM", 16, 40)
    model, feeds = recurro.compile(layer.model(), device="cuda"), layer.feeds(steps=6, batch=3)
    outputs = model.run(on_gpu(feeds))
    model.synchronize()
    for array in outputs.values():
        assert torch.from_dlpack(array).data_ptr() == array.__cuda_array_interface__["data"][0]
    assert_outputs_match(on_host(outputs), layer.expected(feeds))


def test_a_strided_gpu_array_is_read_by_its_strides():
    layer = Layer("GRU", 16, 40)
    model, feeds = recurro.compile(layer.model(), device="cuda"), layer.feeds(steps=6, batch=3)
    x = on_gpu(feeds)["X"].transpose(0, 2).contiguous().transpose(0, 2)
    outputs = model.run({"X": x})
    model.synchronize()
    assert_outputs_match(on_host(outputs), layer.expected(feeds))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_a_captured_call_replays_on_new_inputs(op, dtype):
    layer = Layer(op, 48, 256, optional=("B", "initial_h"), dtype=dtype)
    model, first = recurro.compile(layer.model(), device="cuda"), layer.feeds(steps=12, batch=5)
    feeds = on_gpu(first)
    out = on_gpu({name: np.full_like(array, np.nan) for name, array in layer.expected(first).items()})
    model.prepare(feeds)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.run(feeds, out=out, stream=torch.cuda.current_stream())
    for seed in (1, 2):
        fresh = layer.feeds(steps=12, batch=5, seed=seed)
        for name, tensor in on_gpu(fresh).items():
            feeds[name].copy_(tensor)
        graph.replay()
        assert_outputs_match(on_host(out), layer.expected(fresh))


def test_a_fault_found_on_the_device_is_raised_by_synchronize():
    layer = Layer("GRU", optional=("B", "sequence_lens"))
    model = recurro.compile(layer.model(), device="cuda")
    feeds = layer.feeds(steps=4, batch=3) | {"sequence_lens": np.array([2, 9, 4], np.int32)}
    model.run(on_gpu(feeds))
    with pytest.raises(recurro.InputError, match="sequence_lens"):
        model.synchronize()
