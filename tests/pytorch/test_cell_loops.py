"""Where kernels could not do what a cell's Python loop does, a Recurrent still gives what that loop gives."""

import copy
import functools
import io
import random
import threading
import types
import typing

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import recurro  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, doubles, with_gradients  # noqa: E402


def plain(cell, x, state, static=()):
    ys = []
    for frame in x:
        y, state = cell(frame, state, *static)
        ys.append(y)
    return torch.stack(ys), state


def compare(program, fused=None):
    """Runs `program(make)` with plain loops and with layers, from one seed. `make` takes a cell."""
    layers, results = [], []

    def layer(cell):
        layers.append(Recurrent(cell))
        return layers[-1]

    for make in (lambda cell: functools.partial(plain, cell), layer):
        torch.manual_seed(0), random.seed(0)
        results.append(tree_leaves(program(make)))
    assert_all_close(results[1], results[0])
    assert fused is None or bool(layers[-1].explain().kernels) == fused


class Cell(nn.Module):
    """Scales its step by `factor(self, x, h)`."""

    def __init__(self, factor=lambda *_: 1, **attributes):
        super().__init__()
        self.linear, self.factor = nn.Linear(4, 4).double(), factor
        vars(self).update(attributes)

    def forward(self, x, h):
        h = self.linear(x + h).tanh() * self.factor(self, x, h)
        return h, h


def given():
    return doubles(4, 2, 4).detach(), doubles(2, 4).detach()


def assigning(x, state):
    state["h"] = (x + state["h"]).tanh()
    return state["h"], state


WRITES = {
    "the state": lambda x, s: (s["h"].mul_(0.9).add_(x).tanh(), s),
    "the state, which is y too": lambda x, s: (s["h"].add_(x), s),
    "a view of the state": lambda x, s: (s["h"][0].add_(x[0]) * 1, s),
    "x_t": lambda x, s: (x.relu_() + s["h"], s),
    "the state's dict": assigning,
    "a dict that is not returned": lambda x, s: (assigning(x, s)[0], dict(s)),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_an_argument_reaches_the_caller(name):
    def program(make):
        run, (x, h) = make(WRITES[name]), given()
        state = {"h": h}
        return [run(x, state)[0] for _ in range(3)], x, h, state

    compare(program, fused=name == "the state's dict")


def test_a_function_that_takes_the_place_of_a_pure_one_is_called_at_every_step():
    def program(make):
        run, inputs = make(cell := Cell(lambda s, *_: 1 + (s.noise() > 0.7), noise=float)), given()
        before, cell.noise = [run(*inputs), run(*inputs)], random.random
        return before, run(*inputs), run(*inputs)

    compare(program)


def test_a_module_whose_function_turns_random_is_refused_once_it_has_drawn():
    library = types.ModuleType("library")
    cell = Cell(lambda *_: torch.get_num_threads() and library.noise())  # It needs a rehearsal in each call.
    library.noise, layer, inputs = float, Recurrent(cell), given()
    layer(*inputs), layer(*inputs)
    library.noise = random.random
    with pytest.raises(recurro.UnsupportedError, match="had no effect before"):
        layer(*inputs)
    random.seed(0)
    got = layer(*inputs)
    random.seed(0)
    assert_all_close(got, plain(cell, *inputs))


def test_an_array_that_starts_to_decay_does_so_at_every_step():
    def program(make):
        cell = Cell(
            lambda s, *_: float(np.multiply(s.heat, s.decay, out=s.heat)[0]), heat=np.ones(1), decay=1
        )
        run, inputs = make(cell), given()
        before, cell.decay = [run(*inputs), run(*inputs)], 0.5
        return before, run(*inputs), torch.tensor(cell.heat)

    compare(program)


class Counting(nn.Module):
    count = 0

    def forward(self, weight):
        self.count += 1
        return weight / self.count


PARAMETRIZATIONS = {
    "dropout": lambda x: parametrize.register_parametrization(x, "weight", nn.Dropout(0.5)),
    "a count": lambda x: parametrize.register_parametrization(x, "weight", Counting()),
    "spectral_norm": parametrizations.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "orthogonal": parametrizations.orthogonal,
}


@pytest.mark.parametrize("name", PARAMETRIZATIONS)
def test_a_parametrization_runs_once_a_call_only_if_that_changes_nothing(name):
    def program(make):
        PARAMETRIZATIONS[name]((cell := Cell()).linear)
        run = make(cell)
        return [with_gradients(run(*given()), list(cell.parameters())) for _ in range(2)], list(
            cell.buffers()
        )

    compare(program, fused=name in ("weight_norm", "orthogonal"))


def caught(cell, x, h):
    try:
        return float(h.detach().abs().max())
    except Exception:  # noqa: BLE001
        return 1


def caught_whatever_it_is(cell, x, h):
    try:
        return random.random()
    except BaseException:  # noqa: BLE001
        return 1


def locked(cell, x, h):
    with cell.lock:
        return copy.copy({"factor": 2})["factor"]


#: Each with whether kernels can serve it.
QUESTIONS = {
    "type": (lambda s, x, h: 1 + (type(x) is torch.Tensor), True),
    "a parameter's type": (lambda s, x, h: 1 + (type(h) is torch.Tensor), False),
    "a weight's gradient": (lambda s, x, h: 1 if s.linear.bias.grad is None else s.linear.bias.grad, True),
    "a weight's strides": (lambda s, x, h: s.linear.weight.stride(0), True),
    "a lock and a copy": (locked, True),
    "a subclass": (lambda s, x, h: 1 + isinstance(h, nn.Parameter), False),
    "an attribute": (lambda s, x, h: getattr(h, "scale", 1), False),
    "identity": (lambda s, x, h: 1 + (h is s.first), False),
    "a cast's identity": (lambda s, x, h: 1 + (h.to(x.dtype) is h), False),
    "strides": (lambda s, x, h: 1 + h.is_contiguous(), False),
    "a deep copy": (lambda s, x, h: copy.deepcopy(h.detach()), False),
    "a caught refusal": (caught, False),
    "a caught interruption": (caught_whatever_it_is, False),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_cell_gets_the_answers_of_real_tensors(name):
    def program(make):
        first = nn.Parameter(doubles(4, 2).detach().t())
        run, (x, _) = make(cell := Cell(QUESTIONS[name][0], first=first, lock=threading.Lock())), given()
        first.scale, before = 3, run(x, first)
        cell.linear.bias.grad = doubles(4).detach()
        return before, run(x, first), run(x, first)

    compare(program, fused=QUESTIONS[name][1])


def test_a_type_that_is_spelled_in_a_step_does_not_stop_it_from_fusing():
    class Gain(typing.Generic[typing.AnyStr]): ...

    layer = Recurrent(Cell(lambda cell, x, h: typing.cast(Gain[str], x)))
    x, h = given()
    assert_all_close(layer(x, h), plain(layer.cell, x, h))
    assert layer.explain().kernels


def test_an_interruption_at_the_end_of_a_block_leaves_it():
    def factor(cell, x, h):
        with cell.lock, torch.no_grad():
            if cell.flag:
                x.exp()
        return 1

    layer = Recurrent(cell := Cell(factor, flag=True, lock=threading.RLock()))
    layer(*given())
    cell.flag = False
    assert layer(*given())[0].requires_grad and torch.is_grad_enabled()
    assert not cell.lock._is_owned()


def test_kept_tensors_are_in_the_graph_of_y():
    def program(make):
        run = make(cell := Cell(lambda s, x, h: s.log.append(h) or 1, log=[]))
        y, _ = run(*given())
        cell.log[2].register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return torch.autograd.grad(y.sum(), [*cell.log[1:], cell.linear.weight])

    compare(program, fused=False)


def test_compiled_code_may_change_an_array_between_two_calls():
    array, inputs = np.ones(1), given()
    cell = Cell(lambda *_: float(array[0]))

    def twice(run):
        y = run(*inputs)[0]
        array[0] += 1
        return y, run(*inputs)[0]

    torch.compiler.reset()
    got, array[0] = torch.compile(twice, backend="eager")(Recurrent(cell)), 1
    assert_all_close(got, twice(functools.partial(plain, cell)))


def test_a_cache_may_be_filled_under_a_checkpoint():
    def masked(cell, x, h):
        if cell.mask is None:
            cell.mask = torch.arange(4)
        return cell.mask

    def program(make):
        run = make(cell := Cell(masked, mask=None))
        return with_gradients(checkpoint(run, *given(), use_reentrant=False), list(cell.parameters()))

    compare(program, fused=True)


def test_a_bias_may_change_before_the_backward_pass():
    gradients, x = [], torch.randn(5, 3, 4)
    for layer in (gru := nn.GRU(4, 6), recurro.torch.replace(copy.deepcopy(gru))):
        y, _ = layer(x)
        with torch.no_grad():
            layer.bias_hh_l0 += 1
        gradients.append(torch.autograd.grad(y.sum(), list(layer.parameters())))
    assert_all_close(*gradients, 1e-5)


def test_a_replaced_layer_loads_where_torchs_class_is_allowed():
    layer, file = recurro.torch.replace(nn.LSTM(4, 6)), io.BytesIO()
    torch.save(layer, file)
    with torch.serialization.safe_globals([nn.LSTM]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_all_close(list(loaded.parameters()), list(layer.parameters()), 0)
