"""A Python number that keeps changing becomes an input of the kernels."""

import math

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from recurro.frontends.torch.survey import Survey  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.engine_cells import check_on_gpu, on_gpus  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles, is_fused, loop  # noqa: E402


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, v, slope):
        context.v, context.slope = v, slope
        return (v > 0).to(v.dtype)

    backward = staticmethod(lambda context, g: (g / (context.slope * context.v.abs() + 1) ** 2, None))


class Annealed(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.tau, self.linear = update, 0.9, nn.Linear(4, 4).double()

    def forward(self, x, h, *static):
        h = self.update(self, x + self.linear(h), *static)
        return h, h


def with_scratch(self, v):
    self.v = v * self.tau
    return Spike.apply(self.v, 1 / self.tau) + self.v / 2


UPDATES = {
    "derived": lambda self, v: (v / self.tau).tanh() * math.exp(-self.tau) + (1 - self.tau),
    "with scratch": with_scratch,
    "only in a backward": lambda self, v: Spike.apply(v, self.tau),
    "in activations": lambda self, v: (
        F.leaky_relu(v, self.tau).clamp(-1, self.tau) + F.softplus(v, self.tau) / 9
    ),
    "made a tensor": lambda self, v: v.tanh() * torch.as_tensor(self.tau) + torch.full_like(v, self.tau),
    "an integer": lambda self, v: (v / round(100 * self.tau)).tanh(),
}


def given(steps=16, rows=3):
    return doubles(steps, rows, 4), doubles(rows, 4)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (n > 0)) for n, x in enumerate(UPDATES)]
)
def test_only_the_second_value_compiles(name, monkeypatch):
    layer, careful = Recurrent(cell := Annealed(UPDATES[name])), Survey._careful
    for n, cell.tau in enumerate([0.9, 0.8, 0.7, 0.6, 0.5, 1.0, 0.9]):
        monkeypatch.setattr(Survey, "_careful", careful if n < 4 else None)
        check_cell(cell, *given(), layer=layer)
    assert len(layer._traces.entries) == 2 and is_fused(layer)


@pytest.mark.slow
def test_a_number_in_static_serves_other_batches_and_lengths():
    layer = Recurrent(cell := Annealed(lambda self, v, tau: (v / tau).tanh()))
    for tau, rows, lengths in [
        (2.0, 3, None),
        (3.0, 3, None),
        (4.0, 2, None),
        (5.0, 2, torch.tensor([9, 4])),
    ]:
        check_cell(cell, *given(rows=rows), lengths, (tau,), layer=layer)
    assert len(layer._traces.entries) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["derived", "with scratch"])
def test_a_value_that_stays_needs_no_more_rehearsals(name, monkeypatch):
    layer = Recurrent(cell := Annealed(UPDATES[name]))
    for cell.tau in [*(0.9 - n / 100 for n in range(40)), *[0.25] * 4]:
        layer(*given())
    monkeypatch.setattr(Survey, "run", None)
    check_cell(cell, *given(), layer=layer)


@pytest.mark.slow
def test_a_rate_of_dropout_is_followed():
    layer = Recurrent(lambda x, h, p: (F.dropout(x, p), h))
    for p in (0.1, 0.2, 0.75, 0.0, 1.0):
        y, _ = layer(torch.ones(100, 10, 10), (), static=p)
        assert abs(y.eq(0).float().mean() - p) < 0.02 and y.max() == pytest.approx(
            1 / (1 - p) if p < 1 else 0
        )
    assert len(layer._traces.entries) == 2
    with pytest.raises(ValueError, match="between 0 and 1"):
        layer(torch.ones(100, 10, 10), (), static=1.5)


@pytest.mark.slow
def test_a_number_that_only_the_first_step_has_is_not_taken_for_all():
    def update(self, v):
        scale, self.tau = self.tau, 0.5
        return (v * scale).tanh()

    layer, other, (x, h) = Recurrent(Annealed(update)), Annealed(update), given()
    other.linear = layer.cell.linear
    for layer.cell.tau in (0.5, 0.9, 0.8, 0.7):
        other.tau = layer.cell.tau
        assert_all_close(layer(x, h), loop(other, x, h))


@pytest.mark.slow
def test_a_cache_is_filled_with_the_present_number():
    def update(self, v):
        if self.ramp is None:
            self.ramp = torch.arange(4) * self.tau
        return (v * self.ramp).tanh()

    layer = Recurrent(cell := Annealed(update))
    for cell.tau in (0.5, 0.25, 0.75):
        cell.ramp = None
        check_cell(cell, *given(), layer=layer)
        assert cell.ramp.equal(torch.arange(4) * cell.tau)


@pytest.mark.slow
def test_a_compiled_function_compiles_no_further():
    graphs, cell, (x, h) = [], Annealed(UPDATES["derived"]), given()
    layer = torch.compile(Recurrent(cell), backend=lambda graph, _: graphs.append(1) or graph, fullgraph=True)
    for cell.tau in (0.9, 0.8, 0.7, 0.6):
        assert_all_close(layer(x, h), loop(cell, x, h))
    assert len(graphs) == 2


@pytest.mark.slow
def test_a_number_that_cannot_be_an_input_is_named_in_a_warning(caplog):
    layer = Recurrent(cell := Annealed(lambda self, v: F.layer_norm(v, (4,), eps=self.tau)))
    for cell.tau in (0.9, 0.8, 0.7, 0.6, 0.5):
        assert_all_close(layer(*(inputs := given())), loop(cell, *inputs))
    assert caplog.text.count("compiles again for each new number") == 1 and "eps=self.tau" in caplog.text


@on_gpus
def test_the_cuda_engine_fuses_a_function_with_scratch_and_numbers(any_device):
    def update(self, v):
        self.v = F.dropout(v, self.tau / 4) * self.tau
        return Spike.apply(self.v, self.tau**2) / 4 + v.tanh() * (1 - self.tau)

    layer = Recurrent(cell := Annealed(update).float())
    for cell.tau in (0.9, 0.8):
        layer(torch.randn(6, 3, 4), torch.randn(3, 4))
    check_on_gpu(layer)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["derived", "with scratch"])
def test_a_gpu_follows_the_numbers_without_waiting(name):
    layer = Recurrent(cell := Annealed(UPDATES[name]).cuda().float())
    x, h = (y.detach().float().cuda().requires_grad_() for y in given())
    for cell.tau in (0.9, 0.8, 0.7, 0.6):
        check_cell(cell, x, h, layer=layer, tolerance=1e-4)
    cell.tau = 0.5
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, h)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(layer._traces.entries) == 2 and is_fused(layer)
