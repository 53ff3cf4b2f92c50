"""The layers work under autocast, torch.compile, torch.func, checkpointing and DDP."""

import copy
import os
import pickle
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import recurro.torch  # noqa: E402
from cells import IndRNN, PeepholeLSTM, looped  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, doubles, with_gradients  # noqa: E402

LAYERS = {
    "LSTM": lambda: recurro.torch.LSTM(16, 32),
    "cell": lambda: Recurrent(PeepholeLSTM(16, 32)),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return LAYERS[request.param]()


def results(layer, x, call=None):
    return with_gradients((layer if call is None else call)(x), [x, list(layer.parameters())])


def sequence(steps=6, batch=4, device="cpu"):
    return torch.randn(steps, batch, 16, device=device, requires_grad=True)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.arguments[op] = args
        return op(*args, **kwargs or {})


def test_opcheck_passes(layer, native_device):
    forward, backward = torch.ops.recurro.forward.default, torch.ops.recurro.backward.default
    with Calls() as calls:
        results(layer.to(native_device), sequence(device=native_device))
    key, inputs, _ = calls.arguments[forward]
    torch.library.opcheck(forward, calls.arguments[forward])
    torch.library.opcheck(forward, (key, [x.detach() for x in inputs], []))
    torch.library.opcheck(
        backward, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, calls.arguments[backward])
    )


def test_a_graph_captured_for_inference_still_trains(layer):
    x = sequence()
    with torch.no_grad():
        captured = torch.export.export(layer, (x.detach(),)).module()
    assert_all_close(results(captured, x), results(layer, x), 1e-6)


def test_torch_func_and_checkpointing_give_the_same_gradients(layer):
    x = sequence()
    expected = results(layer, x)
    again = results(layer, x, lambda x: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False))
    assert_all_close(again, expected, 0)
    weights = dict(layer.named_parameters())
    got = torch.func.grad(lambda w: torch.func.functional_call(layer, w, x)[0].sum())(weights)
    assert_all_close(list(got.values()), torch.autograd.grad(layer(x)[0].sum(), list(weights.values())), 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_multiplies_in_16_bits_and_gives_float32_gradients(layer, dtype, native_device):
    layer, x = layer.to(native_device), sequence(device=native_device)
    exact = results(layer, x)
    with torch.autocast(native_device, dtype):
        outputs = layer(x)
        if isinstance(layer, Recurrent):
            expected = looped(layer.cell, x)[0].dtype
        else:  # cuDNN may give float16 for bfloat16, and oneDNN lacks both on many processors.
            expected = torch.nn.LSTM.forward(layer, x)[0].dtype if x.is_cuda else dtype
    got = with_gradients(outputs, [x, list(layer.parameters())])
    assert [y.dtype for y in got] == [expected] * 3 + [torch.float32] * (len(got) - 3)
    assert_all_close(got, exact, 4 * torch.finfo(dtype).eps)
    assert not torch.allclose(got[0].float(), exact[0], 0, 1e-6)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compile_makes_one_graph_for_any_length_and_batch(layer, backend):
    device = "cuda" if backend == "inductor" else "cpu"
    compiled = torch.compile(layer.to(device), fullgraph=True, backend=backend)
    for n, size in enumerate([(6, 4), (7, 3), (9, 5)]):
        x = sequence(*size, device)
        with torch.compiler.set_stance("fail_on_recompile" if n == 2 else "default"):
            assert_all_close(results(layer, x, compiled), results(layer, x), 1e-6)


def test_compiled_code_sees_a_changed_attribute():
    class Leaky(IndRNN):
        leak = 0.5

        def forward(self, x, state):
            h = (self.leak if self.training else 1) * state[0] + self.from_x(x)
            return h, (h,)

    torch.compiler.reset()
    first, second, x = Recurrent(Leaky(16, 16)), Recurrent(Leaky(16, 4)), sequence()
    compiled = torch.compile(lambda x: second(first(x)[0])[0], fullgraph=True, backend="eager")
    for leak, training in [(0.5, True), (0.25, True), (0.125, True), (0.125, False)]:
        first.train(training).cell.leak = leak
        with torch.no_grad():
            assert_all_close([compiled(x)], [looped(second.cell, looped(first.cell, x)[0])[0]], 1e-5)


def test_layers_and_constants_that_differ_share_no_compiled_code():
    def cell(x, state, gain):
        return gain * x + state[0], (x,)

    torch.compiler.reset()
    x, state = torch.randn(3, 3, 2), (torch.randn(3, 2),)
    for gain, options in [
        (2, {}),
        (3, {}),
        (0.5, {}),
        (0.2, {}),
        (2, {"reverse": True}),
        (2, {"batch_first": True}),
    ]:
        layer = Recurrent(cell, **options)
        got = torch.compile(layer, fullgraph=True, backend="eager")(x, state, None, (gain,))
        assert_all_close(got[:1], layer(x, state, None, (gain,))[:1], 0)


def test_a_packed_sequence_compiles_whole(layer):
    x = torch.nn.utils.rnn.pack_padded_sequence(sequence().detach(), [2, 6, 1, 4], enforce_sorted=False)
    got, expected = torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x)
    assert_all_close([got[0].data, *got[1]], [expected[0].data, *expected[1]], 0)


def test_a_layer_that_has_run_is_copied_and_pickled_with_its_own_weights():
    layer, x = Recurrent(IndRNN(3, 4).double()), doubles(4, 2, 3)
    expected = results(layer, x)
    others = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.cell.decay.data.zero_()
    for other in others:
        assert_all_close(results(other, x), expected, 0)


TRAINER = """
import datetime, sys, torch, recurro.torch
from cells import IndRNN

def trained(wrap, rows):
    torch.manual_seed(0)
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = recurro.torch.RNN(3, 4), recurro.torch.Recurrent(IndRNN(4, 4))
        def forward(self, x):
            return self.second(self.first(x)[0])[0]
    net = wrap(Net().double())
    optimiser = torch.optim.SGD(net.parameters(), 0.5)
    for x in torch.randn(3, 5, 4, 3, dtype=torch.float64):
        optimiser.zero_grad()
        (net(x[:, rows]) - 1).square().mean().backward()
        optimiser.step()
    return list(net.parameters())

def main(rank):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=5)
    torch.distributed.init_process_group("gloo", sys.argv[1], timeout, world_size=2, rank=rank)
    shared = trained(torch.nn.parallel.DistributedDataParallel, slice(rank, None, 2))
    torch.distributed.destroy_process_group()
    torch.testing.assert_close(shared, trained(lambda net: net, slice(None)), rtol=0, atol=1e-12)

torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_ddp_processes_reach_the_weights_of_one_with_the_whole_batch(tmp_path):
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    store = (tmp_path / "store").as_uri()
    subprocess.run([sys.executable, "-c", TRAINER, store], env=settings, check=True)
