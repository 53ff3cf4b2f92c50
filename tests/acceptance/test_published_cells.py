"""The cells of published packages run unedited as fused kernels, and match their own loops."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from recurro.frontends.torch.survey import Survey  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, is_fused, with_gradients  # noqa: E402

STEPS, ROWS, WIDTH = 12, 3, 8


class Wrapped(nn.Module):
    def __init__(self, inner, step):
        super().__init__()
        self.inner, self.step = inner, step

    def forward(self, x, state):
        return self.step(self.inner, x, state)


def through_v(node, x, v):
    node.v = v
    return node(x), node.v


def recurrent(neuron, x, state):
    spikes, potential = neuron(x, *state)
    return spikes, (spikes, potential)


def synaptic(neuron, x, state):
    spikes, *state = neuron(x, *state)
    return spikes, tuple(state)


def own_state(neuron, x, state):
    return neuron(x), state


def ltc(ncps):
    return ncps.LTCCell(pytest.importorskip("ncps.wirings").FullyConnected(WIDTH), WIDTH, ode_unfolds=2)


JELLY = "spikingjelly.activation_based.neuron"
#: Each has its module, a way to make the cell from that, and its first state from a way to make zeros.
CELLS = {
    "Leaky": ("snntorch", lambda snn: snn.Leaky(0.9, learn_beta=True), lambda zeros: zeros()),
    "LIFNode": (JELLY, lambda jelly: Wrapped(jelly.LIFNode(), through_v), lambda _: 0.0),
    "LIFCell": ("norse.torch", lambda norse: norse.LIFCell(), lambda _: None),
    "RLeaky": (
        "snntorch",
        lambda snn: Wrapped(snn.RLeaky(0.9, linear_features=WIDTH), recurrent),
        lambda zeros: (zeros(), zeros()),
    ),
    "Synaptic": (
        "snntorch",
        lambda snn: Wrapped(snn.Synaptic(0.8, 0.9), synaptic),
        lambda zeros: (zeros(), zeros()),
    ),
    "Leaky with its own state": (
        "snntorch",
        lambda snn: Wrapped(snn.Leaky(0.9, init_hidden=True), own_state),
        lambda _: (),
    ),
    "LIFNode with its own state": (JELLY, lambda jelly: Wrapped(jelly.LIFNode(), own_state), lambda _: ()),
    "CfCCell": (
        "ncps.torch",
        lambda ncps: Wrapped(ncps.CfCCell(WIDTH, WIDTH), lambda cell, x, h: cell(x, h, 1.0)),
        lambda zeros: zeros(),
    ),
    "LTCCell": ("ncps.torch", ltc, lambda zeros: zeros()),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (n > 0)) for n, x in enumerate(CELLS)]
)
def test_a_published_cell_is_fused_and_matches_its_loop(name, native_device, monkeypatch):
    module, make, start = CELLS[name]
    torch.manual_seed(0)
    cell = make(pytest.importorskip(module)).to(native_device)
    layer, other = Recurrent(cell), copy.deepcopy(cell)
    for call in range(5):
        if call == 4:
            monkeypatch.setattr(Survey, "run", None)
        x = (2 * torch.randn(STEPS, ROWS, WIDTH) + 0.5).to(native_device).requires_grad_()
        state, ys = start(lambda: torch.zeros(ROWS, WIDTH, device=native_device)), []
        got = with_gradients(layer(x, state), [x, list(cell.parameters())])
        for frame in x:
            y, state = other(frame, state)
            ys.append(y)
        assert_all_close(got, with_gradients((torch.stack(ys), state), [x, list(other.parameters())]), 1e-4)
        assert is_fused(layer)
        for part in (*cell.modules(), *other.modules()):
            if hasattr(part, "detach_hidden"):
                part.mem.detach_()
            elif hasattr(part, "memories"):
                part.detach()
