"""Second derivatives and forward mode agree with those of torch's own layers and loops."""

# ruff: noqa: E402
import copy

import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.autograd import forward_ad, functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import recurro
from recurro.torch import Recurrent, replace
from support import linear_cells
from support.torch_cells import assert_all_close, doubles, loop

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


def penalty(run, x, weights):
    """The gradients of a loss plus a penalty on its slope."""
    loss = sum(y.sin().sum() for y in tree_leaves(run(x)))
    slopes = torch.autograd.grad(loss, x, create_graph=True)
    total = loss + sum(slope.square().sum() for slope in slopes)
    return [*slopes, *torch.autograd.grad(total, [*tree_leaves(x), *weights], materialize_grads=True)]


def bare_penalty(run, x, weights):
    """Its gradient reaches the forward pass in one way only."""
    (slope,) = torch.autograd.grad(tree_leaves(run(x))[0].sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *weights])


def inner_step(run, x, weights):
    """What meta-learning needs: the derivative of the weights' gradients."""
    slopes = torch.autograd.grad(tree_leaves(run(x))[0].square().sum(), weights, create_graph=True)
    return torch.autograd.grad(sum(slope.sin().sum() for slope in slopes), weights, materialize_grads=True)


def third(run, x, weights):
    y = tree_leaves(run(x))[0]
    for _ in range(2):
        (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return torch.autograd.grad(y.square().sum(), [x, *weights])


def tangents(run, x, weights):
    with torch.no_grad(), forward_ad.dual_level():
        return [forward_ad.unpack_dual(y).tangent for y in tree_leaves(run(forward_ad.make_dual(x, x.cos())))]


def gradient_of_tangents(run, x, weights):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(tree_leaves(run(forward_ad.make_dual(x, x.cos())))[0]).tangent
    return torch.autograd.grad(tangent.square().sum(), [x, *weights], materialize_grads=True)


def tangent_of_gradient(run, x, weights):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        slopes = torch.autograd.grad(tree_leaves(run(dual))[0].sin().sum(), [dual, *weights])
        return [forward_ad.unpack_dual(slope).tangent for slope in slopes]


def scalar(run):
    return lambda x: tree_leaves(run(x))[0].sin().sum()


TRANSFORMS = {
    "jvp": lambda run, x, _: torch.func.jvp(run, (x,), (x.cos(),)),
    "jacfwd": lambda run, x, _: torch.func.jacfwd(run)(x),
    "hessian": lambda run, x, _: torch.func.hessian(scalar(run))(x),
    "jacrev twice": lambda run, x, _: torch.func.jacrev(torch.func.jacrev(scalar(run)))(x),
    "jacfwd twice": lambda run, x, _: torch.func.jacfwd(torch.func.jacfwd(scalar(run)))(x),
    "jacrev of jacfwd": lambda run, x, _: torch.func.jacrev(torch.func.jacfwd(scalar(run)))(x),
    "functional.jvp": lambda run, x, _: functional.jvp(scalar(run), x, x.cos()),
    "functional.hvp": lambda run, x, _: functional.hvp(scalar(run), x, x.cos()),
    "functional.vhp": lambda run, x, _: functional.vhp(scalar(run), x, x.cos()),
    "functional.hessian": lambda run, x, _: functional.hessian(scalar(run), x, vectorize=True),
    "functional.jacobian": lambda run, x, _: functional.jacobian(
        scalar(run), x, vectorize=True, strategy="forward-mode"
    ),
}


def check_layer(story, theirs, x, call=lambda layer, x: layer(x), device="cpu", tolerance=1e-9):
    told = []
    for layer, own in ((replace(copy.deepcopy(theirs)).to(device), x.to(device)), (theirs, x)):
        torch.manual_seed(0)
        told.append(tree_leaves(story(lambda x, layer=layer: call(layer, x), own, list(layer.parameters()))))
    assert_all_close(*told, tolerance)


def check_cell(story, cell, x, state, lengths=None, reverse=False):
    layer = Recurrent(cell, reverse=reverse)
    weights = [*layer.parameters(), *(x for x in state if x.requires_grad)]
    got = story(lambda x: layer(x, state, lengths), x, weights)
    assert "torch" not in {node.engine for node in layer.explain().nodes}
    expected = story(lambda x: loop(cell, x, state, lengths, reverse=reverse), x, weights)
    assert_all_close(tree_leaves(got), tree_leaves(expected))


def packed(layer, x):
    y, state = layer(pack_padded_sequence(x, [2, len(x), 1], enforce_sorted=False))
    return y.data, state


def with_state(layer, x):
    return layer(x, (x[:1].tanh(), x[1:2]))


@pytest.mark.parametrize("story", [penalty, tangents, pytest.param(inner_step, marks=slow)])
def test_an_lstm_has_torchs_derivatives(story):
    check_layer(story, nn.LSTM(4, 4).double(), doubles(5, 3, 4), with_state)


@slow
@pytest.mark.parametrize("story", [penalty, inner_step, tangents])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3, "dropout": 0.4}),
        ("GRU", {"num_layers": 2, "batch_first": True, "bias": False, "dropout": 0.4}),
        ("RNN", {"bidirectional": True, "nonlinearity": "relu"}),
    ],
)
def test_every_option_has_torchs_derivatives(story, kind, options):
    check_layer(story, getattr(nn, kind)(4, 6, **options).double(), doubles(5, 3, 4))


@slow
@pytest.mark.parametrize("story", [penalty, inner_step])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_packed_sequence_has_torchs_derivatives(story, kind):
    check_layer(story, getattr(nn, kind)(4, 6, 2, bidirectional=True).double(), doubles(5, 3, 4), packed)


@slow
@pytest.mark.parametrize("story", [third, gradient_of_tangents, tangent_of_gradient])
def test_the_modes_compose(story):
    check_layer(story, nn.GRU(2, 3).double(), doubles(3, 2, 2))


@slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torchs_transforms_give_what_they_do_for_its_layers(name):
    check_layer(TRANSFORMS[name], nn.RNN(2, 3).double(), doubles(3, 2, 2))


@slow
def test_both_orders_and_modes_pass_torchs_checks():
    layer = recurro.torch.GRU(2, 2, bias=False).double()
    names = [name for name, _ in layer.named_parameters()]

    def run(x, h, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), (x, h))

    inputs = (doubles(3, 2, 2), doubles(1, 2, 2), *layer.parameters())
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, check_batched_forward_grad=True)
    assert torch.autograd.gradgradcheck(run, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@slow
def test_a_new_length_compiles_no_second_derivative(capfd, monkeypatch):
    layer = nn.LSTM(4, 5).double()
    check_layer(penalty, layer, doubles(5, 3, 4))
    monkeypatch.setenv("RECURRO_DEBUG", "1")
    check_layer(penalty, layer, doubles(9, 3, 4))
    assert "recurro:" not in capfd.readouterr().err


@slow
@pytest.mark.parametrize("story", [penalty, tangents])
def test_autocast_gives_derivatives_near_those_of_float32(story):
    def call(layer, x):
        with torch.autocast("cpu", enabled=type(layer) is not nn.GRU):
            return layer(x)[0].float()

    check_layer(story, nn.GRU(4, 8), torch.randn(5, 3, 4, requires_grad=True), call, tolerance=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("story", [penalty, inner_step, tangents])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_gpu_has_the_derivatives_that_cudnn_lacks(story, kind):
    layer = getattr(nn, kind)(16, 32, 2, bidirectional=True).double()
    check_layer(story, layer, doubles(7, 3, 16), device="cuda")
    if story is not tangents:
        check_layer(story, layer, doubles(7, 3, 16), packed, device="cuda")


class Normed(nn.Module):
    """What the backward pass leaves until after its loop divides by saved values."""

    def __init__(self):
        super().__init__()
        self.scale, self.from_x, self.from_h = nn.Parameter(torch.rand(4)), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, state):
        x = self.scale * x / (x.square().sum(-1, keepdim=True) + 1).sqrt()
        h = (self.from_x(x) + self.from_h(state[0])).softmax(-1)
        return h, (h,)


class Convolved(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 2, 3, padding=1)

    def forward(self, x, state):
        h = self.conv(torch.cat([x.view(-1, 2, 2), state[0].view(-1, 2, 2)], 1)).tanh().flatten(1)
        return h, (h,)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, v):
        context.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(context, g):
        return g / (1 + context.saved_tensors[0].square())


class Squash(torch.autograd.Function):
    """Its backward pass reads its output, and is not linear."""

    @staticmethod
    def forward(context, v):
        context.save_for_backward(y := v.tanh())
        return y

    @staticmethod
    def backward(context, g):
        return g.tanh() * (2 - context.saved_tensors[0])


class Firing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.mix, self.function = nn.Linear(4, 4), function

    def forward(self, x, state):
        v = 0.9 * state[0] + self.mix(x)
        spike = self.function.apply(v)
        return spike * v, (v * (1 - spike),)


@slow
@pytest.mark.parametrize("story", [penalty, inner_step, tangents])
@pytest.mark.parametrize("lengths", [None, [5, 0, 2]])
@pytest.mark.parametrize("cell", [Normed, Convolved])
def test_a_cell_has_its_loops_derivatives(story, cell, lengths):
    lengths = lengths and torch.tensor(lengths)
    check_cell(story, cell().double(), doubles(5, 3, 4), (doubles(3, 4),), lengths, reverse=cell is Normed)


@pytest.mark.parametrize(
    ("story", "function"),
    [(bare_penalty, Squash), *(pytest.param(x, Spike, marks=slow) for x in (penalty, inner_step, third))],
)
def test_a_functions_backward_pass_is_differentiated_as_torch_does(story, function):
    check_cell(story, Firing(function).double(), doubles(5, 3, 4), (doubles(3, 4),))


@slow
@pytest.mark.parametrize("grad", [True, False])
def test_a_functions_tangents_are_the_transpose_of_its_backward_pass(grad):
    cell, x, state = Firing(Spike).double(), doubles(5, 3, 4), (doubles(3, 4),)
    with torch.set_grad_enabled(grad), forward_ad.dual_level():
        got = forward_ad.unpack_dual(Recurrent(cell)(forward_ad.make_dual(x, x.cos()), state)[0])
    assert_all_close(got, functional.jvp(lambda x: loop(cell, x, state)[0], x, x.cos()))


@slow
def test_a_backward_pass_that_is_not_linear_has_no_forward_mode():
    layer, x = Recurrent(Firing(Squash).double()), doubles(5, 3, 4)
    with pytest.raises(recurro.UnsupportedError, match="not linear"):
        tangents(lambda x: layer(x, (x[0],)), x, [])


@slow
def test_tangents_pass_through_no_grad_and_gradients_do_not():
    def cell(x, state):
        with torch.no_grad():
            scale = x.abs() + 1
        return x / scale, state

    x, layer = doubles(3, 2, 4), Recurrent(cell)
    for story in (penalty, penalty, tangents, gradient_of_tangents, penalty):
        assert_all_close(story(lambda x: layer(x, ()), x, []), story(lambda x: loop(cell, x, ()), x, []))
    assert torch.is_grad_enabled()


@slow
def test_a_packed_cell_has_its_loops_second_derivative():
    cell, x, state, lengths = Normed().double(), doubles(5, 3, 4), (doubles(3, 4),), torch.tensor([2, 5, 1])

    def run(x):
        y, last = Recurrent(cell)(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return pad_packed_sequence(y)[0], last

    weights = list(cell.parameters())
    assert_all_close(penalty(run, x, weights), penalty(lambda x: loop(cell, x, state, lengths), x, weights))


@slow
def test_every_order_sees_the_same_random_numbers():
    def cell(x, state):
        h = nn.functional.dropout(x + state[0], 0.3).tanh() * torch.randn_like(x)
        return h, (h,)

    def run(x):
        torch.manual_seed(0)
        return layer(x, state)[0]

    layer, state = Recurrent(cell), (doubles(2, 4),)
    assert torch.autograd.gradgradcheck(run, (doubles(3, 2, 4),), check_fwd_over_rev=True, fast_mode=True)


@slow
def test_a_gelu_in_float32_has_its_second_derivative_at_zero():
    def cell(x, state):
        return nn.functional.gelu(x), state

    x = torch.linspace(-3, 3, 13).reshape(1, 1, -1).requires_grad_()
    runs = (Recurrent(cell), lambda *given: loop(cell, *given))
    assert_all_close(*(bare_penalty(lambda x, run=run: run(x, ()), x, []) for run in runs), 1e-5)


@slow
def test_a_product_with_a_zero_has_its_second_derivative():
    def cell(x, state):
        return x.prod(-1) * state[0], state

    x = (doubles(2, 3, 4) * (torch.arange(4) >= torch.arange(3)[:, None])).detach().requires_grad_()
    check_cell(TRANSFORMS["functional.vhp"], cell, x, (doubles(3),))


@slow
@pytest.mark.parametrize("story", [penalty, tangents])
@pytest.mark.parametrize("cell", [linear_cells.rwkv7, linear_cells.one_exp_for_both_sides])
def test_a_chunked_cell_has_its_loops_derivatives(story, cell):
    x, state = linear_cells.drawn(cell, keys=16, values=16, steps=40)
    layer = Recurrent(cell)
    got = story(lambda k: layer(x | {"k": k}, state), x["k"], [*x.values(), state])
    assert layer.explain().recurrences[0].chunk
    expected = story(lambda k: loop(cell, x | {"k": k}, state), x["k"], [*x.values(), state])
    assert_all_close(got, expected)
