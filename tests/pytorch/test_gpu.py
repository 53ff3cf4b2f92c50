"""On a GPU the layers train as torch's do in float64, in CUDA graphs and on side streams too."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence  # noqa: E402

import recurro.torch  # noqa: E402
from cells import CELLS, PeepholeLSTM, looped  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, loop, with_gradients  # noqa: E402

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def results(module, x, call=None):
    x = x.to(next(module.parameters())).detach().requires_grad_()
    return with_gradients(module(x) if call is None else call(module, x), [x, list(module.parameters())])


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (nn.LSTM, torch.float16, {}),
        (nn.GRU, torch.bfloat16, {"batch_first": True}),
        (nn.GRU, torch.float32, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, torch.float16, {"proj_size": 32, "bidirectional": True}),
    ],
)
def test_a_replaced_layer_trains_on_the_weights_that_cudnn_flattened(kind, dtype, options):
    torch.manual_seed(0)
    layer, x = kind(37, 64, **options).to("cuda", dtype), torch.randn(20, 11, 37).to(dtype)
    expected = results(copy.deepcopy(layer).to("cpu", torch.float64), x)
    got = results(recurro.torch.replace(layer), x)
    assert_all_close(got, expected, TOLERANCES[dtype])
    for _ in range(20):
        assert_all_close(results(layer, x), got, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_call_follows_the_switch_for_tf32(compiled):
    torch.manual_seed(0)
    layer, x = nn.LSTM(64, 256), torch.randn(20, 48, 64)
    expected = results(copy.deepcopy(layer).double(), x)
    layer = recurro.torch.replace(layer.cuda())
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    exact = results(layer, x)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        rough = results(layer, x)
    assert_all_close(exact, expected, TOLERANCES[torch.float32])
    assert_all_close(rough, expected, TOLERANCES[torch.float16])
    assert not torch.equal(rough[0], exact[0])
    assert_all_close(results(layer, x), exact, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CELLS)
def test_an_example_cell_trains_in_fused_kernels(name, dtype):
    torch.manual_seed(0)
    cell, x = CELLS[name](32, 64).to(dtype), torch.randn(20, 8, 32).to(dtype)
    expected = results(copy.deepcopy(cell).double(), x, looped)
    layer = Recurrent(cell.cuda())
    assert_all_close(results(layer, x), expected, TOLERANCES[dtype])
    recurrences = [x["name"] for x in layer.explain().to_dict()["kernels"] if x["kind"] == "recurrence"]
    assert {name.split(":")[0] for name in recurrences} == {"forward", "backward"}


@pytest.mark.parametrize("form", ["LSTM", "cell", "packed"])
def test_a_training_step_is_captured_in_a_cuda_graph(form):
    torch.manual_seed(0)
    layer = (Recurrent(PeepholeLSTM(16, 32)) if form == "cell" else recurro.torch.LSTM(16, 32)).cuda()
    x, stream = torch.randn(6, 4, 16, device="cuda"), torch.cuda.Stream()
    x, *layout = pack_padded_sequence(x, [2, 6, 1, 4], enforce_sorted=False) if form == "packed" else [x]
    tensors = [x.requires_grad_(), *layer.parameters()]

    def step():
        y, state = layer(PackedSequence(x, *layout) if layout else x)
        y = y.data if layout else y
        return [y.detach(), *torch.autograd.grad((y * y).sum() + state[1].sum(), tensors)]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    for _ in range(2):
        with torch.no_grad():
            for tensor in tensors:
                tensor.mul_(0.5)
        graph.replay()
        assert_all_close(replayed, step(), 1e-6)


def test_lengths_on_the_host_are_checked_at_once():
    layer, x = Recurrent(PeepholeLSTM(16, 32)).cuda(), torch.randn(6, 2, 16, device="cuda")
    with pytest.raises(recurro.InputError, match="from 0 to 6, got 7"):
        layer(x, lengths=[7, 2])
    got = with_gradients(layer(x, lengths=[6, 2]), list(layer.parameters()))
    expected = loop(layer.cell, x, None, torch.tensor([6, 2], device="cuda"))
    assert_all_close(got, with_gradients(expected, list(layer.parameters())), 1e-4)


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="not at the same device"):
        recurro.torch.LSTM(16, 32)(torch.randn(6, 4, 16, device="cuda"))
