"""Recurrent gives what the cell gives in a Python loop, or says why it cannot."""

import copy
import functools
import re
import types

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence  # noqa: E402

import recurro  # noqa: E402
from cells import CELLS, IndRNN, MinGRU  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles, loop, with_gradients  # noqa: E402

LEAK = 0.5
Box = types.SimpleNamespace


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Update(nn.Module):
    """A cell whose next state is `update(cell, x, h)`."""

    def __init__(self, update, **parts):
        super().__init__()
        self.update = update
        self.register_buffer("ones", torch.ones(4))
        for name, part in parts.items():
            setattr(self, name, part)
        self.double()

    def initial_state(self, batch):
        return (self.ones.expand(batch, 4),)

    def forward(self, x, state):
        h = self.update(self, x, state[0])
        return h, (h,)


def fused(layer):
    kernels = layer.explain().to_dict()["kernels"]
    return [x["name"].split(":")[0] for x in kernels if x["kind"] == "recurrence"]


@pytest.mark.parametrize("number", range(len(CELLS)), ids=list(CELLS))
def test_an_example_cell_has_autograds_gradients_and_one_fused_kernel_each_way(number):
    cell, lengths = [*CELLS.values()][number](3, 4).double(), torch.tensor([5, 0, 2]) if number % 2 else None
    state = tuple(doubles(3, 4).detach().abs().requires_grad_() for _ in range(cell.states))
    layer = check_cell(cell, doubles(5, 3, 3), state, lengths, reverse=number in (1, 2))
    assert fused(layer) == ["forward", "backward"]


class Logged(nn.Module):
    """Its second output and its second state have an infinite derivative while the first state is zero."""

    def __init__(self):
        super().__init__()
        self.leak, self.gain = nn.Parameter(doubles(4)), nn.Parameter(doubles(4))

    def forward(self, x, state):
        h = self.leak.sigmoid() * state[0] + x
        size = (self.gain * h).square().sqrt()
        return (h, size), (h, state[1] + size)


@pytest.mark.parametrize("lengths", [None, torch.tensor([6, 3])])
@pytest.mark.parametrize("is_dispatched", [False, True])
def test_an_output_that_the_loss_leaves_out_passes_no_gradient_at_all(lengths, is_dispatched):
    cell, x = Logged(), torch.cat([torch.zeros(2, 2, 4), doubles(4, 2, 4)])
    state, inputs = (torch.zeros(2, 4).double(),) * 2, [x, cell.leak, cell.gain]

    def gradients(results):
        return torch.autograd.grad(results[0][0].square().sum(), inputs, allow_unused=True)

    with torch.autograd.profiler.profile(enabled=is_dispatched):
        *got, unused = gradients(Recurrent(cell)(x, state, lengths))
    assert unused is None
    assert_all_close(got, gradients(loop(cell, x, state, lengths))[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pick", [lambda u: u.topk(5).values[:, -1:], lambda u: u.amax(-1, True)])
def test_the_backward_pass_has_the_forward_mask_where_an_element_meets_itself(pick, dtype):
    weight = (torch.randn(64, 64) / 30).to(dtype)

    def winners(x, state):
        u = x + (0.3 * state[0] if dtype is torch.float32 else state[0] @ weight)
        h = u * (u >= pick(u))
        return h, (h,)

    x = torch.randn(3, 400, 64, dtype=dtype, requires_grad=True)
    y, _ = Recurrent(winners)(x, (torch.randn(400, 64, dtype=dtype),))
    y[-1].sum().backward()
    assert torch.equal(x.grad[-1] != 0, y[-1] != 0)


def test_an_error_of_the_cells_own_says_what_the_cell_was_given():
    with pytest.raises(RuntimeError, match=re.escape("x_t of [2, 3] and a state of ([7, 4],)")):
        Recurrent(MinGRU(3, 4))(torch.randn(5, 2, 3), (torch.zeros(7, 4),))


def test_static_tensors_get_gradients_and_may_change_their_size():
    def attend(x, state, memory, mask, heat):
        scores = (memory @ state[0].unsqueeze(-1)).squeeze(-1) * heat
        weights = scores.masked_fill(~mask, -1e9).softmax(-1)
        h = (x + (weights.unsqueeze(-1) * memory).sum(1)).tanh()
        return (h, weights), (h,)

    layer = Recurrent(attend)
    for size in (6, 7):
        static = doubles(3, size, 4), torch.rand(3, size) > 0.3, 0.5
        check_cell(attend, doubles(5, 3, 4), (doubles(3, 4),), static=static, layer=layer)


def test_sequences_and_states_may_be_tuples_with_integers_and_matrices():
    table = nn.Embedding(9, 4).double()

    def cell(x, state):
        key = table(x[0]) * x[1].unsqueeze(-1)
        memory = 0.9 * state[0] + key.unsqueeze(-1) * key.tanh().unsqueeze(1)
        y = (memory @ key.unsqueeze(-1)).squeeze(-1)
        return (y, y.argmax(-1)), (memory, state[1] + 1)

    x, state = (torch.randint(9, (5, 2)), doubles(5, 2)), (doubles(2, 4, 4), torch.tensor(0))
    inputs = [x, state, table.weight]
    got = with_gradients(Recurrent(cell)(x, state), inputs)
    assert_all_close(got, with_gradients(loop(cell, x, state), inputs))


def test_writes_to_new_and_detached_tensors_keep_their_values_and_gradients():
    def cell(x, state):
        scores = torch.full((len(x), 4), -torch.inf, dtype=x.dtype)
        scores[:, :2] = x[:, 2:]
        total = torch.zeros_like(x)
        total += state[0]
        shared = x * 2
        own = shared.detach()
        own += state[0]
        shared += x
        with torch.autograd.profiler.record_function("a label"):
            h = scores.softmax(-1) + total / 2 + (own * shared).tanh() + (x * 3).detach_()
        return h, (h,)

    check_cell(cell, doubles(5, 3, 4), (doubles(3, 4),))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_of_torchs_gives_what_its_layer_gives(kind):
    cell, x = kind(3, 4).double(), doubles(5, 2, 3)
    whole = getattr(nn, kind.__name__.removesuffix("Cell"))(3, 4).double()
    whole.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})
    y, state = whole(x)
    expected = with_gradients((y, [part.reshape(2, 4) for part in state]), [x, *whole.parameters()])
    assert_all_close(with_gradients(Recurrent(cell)(x), [x, *cell.parameters()]), expected)


def test_a_state_in_a_dict_goes_by_its_keys():
    def cell(x, state):
        return x, {"b": state["b"] + 1, "a": state["a"] + 10}

    _, state = Recurrent(cell)(torch.ones(2, 1, 1), {"a": torch.zeros(1, 1), "b": torch.zeros(1, 1)})
    assert (state["a"].item(), state["b"].item()) == (20, 2)


@pytest.mark.parametrize("batch", [2, 3])
def test_lengths_find_the_batch_of_an_output_on_any_axis(batch):
    def cell(x, state):
        h = (x + state[0]).tanh()
        return torch.stack([h, x]), (h,)

    x, state, lengths = doubles(4, batch, 5), (doubles(batch, 5),), torch.tensor([4, 1, 2][:batch])
    inside = torch.arange(4).unsqueeze(1) < lengths
    expected = loop(cell, x, state)[0] * inside[:, None, :, None]
    got = Recurrent(cell)(x, state, lengths)[0]
    assert_all_close(with_gradients(got, [x, state]), with_gradients(expected, [x, state]))


def test_a_cell_that_mixes_rows_sees_zeros_for_padding():
    cell, lengths = Update(lambda _, x, h: (x + h - (x + h).mean(0)).tanh()), torch.tensor([5, 2, 3])
    x, inside = doubles(5, 3, 4), (torch.arange(5)[:, None] < lengths)[..., None]
    layer, expected = Recurrent(cell), with_gradients(loop(cell, x.where(inside, 0), None, lengths), x)
    assert_all_close(with_gradients(layer(x.where(inside, torch.nan), lengths=lengths), x), expected)
    with torch.no_grad():
        assert_all_close(layer(x.where(inside, torch.nan), lengths=lengths)[:1], expected[:1])


def test_batch_first_and_packed_sequences_give_the_same():
    cell, x, lengths = MinGRU(3, 4).double(), doubles(3, 5, 3), torch.tensor([2, 5, 1])
    y, state = Recurrent(cell, batch_first=True)(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    expected = with_gradients(loop(cell, x.transpose(0, 1), None, lengths), x)
    assert_all_close(with_gradients((pad_packed_sequence(y)[0], state), x), expected)


def test_new_lengths_compile_nothing_and_a_batch_like_the_width_is_not_tied_to_it(compilations):
    cell = IndRNN(4, 4).double()
    layer = check_cell(cell, doubles(4, 4, 4))
    compilations()
    check_cell(cell, doubles(9, 4, 4), layer=layer)
    assert compilations() == 0
    for size in [(3, 2), (1, 1)]:
        check_cell(cell, doubles(*size, 4), layer=layer)
    y, (h,) = layer(doubles(0, 2, 4))
    assert y.shape == (0, 2, 4) and not h.any()
    assert not torch.autograd.grad(y.sum() + h.sum(), cell.decay)[0].any()


def test_a_change_in_anything_that_the_cell_read_is_followed(monkeypatch):
    class Settings:
        gain = 1.0

        def __call__(self, x):
            return self.gain * x

    def update(cell, x, h):
        scale = LEAK * cell.config.rates[0] * (1 if cell.training else 2)
        return (scale * cell.left(h) + shift * cell.right(cell.settings(x))).tanh()

    shift, config = doubles(4), types.SimpleNamespace(rates=[1.0])
    cell = Update(update, left=nn.Linear(4, 4), right=nn.Linear(4, 4), config=config, settings=Settings())
    cell.right.weight = cell.left.weight
    layer, x = Recurrent(cell), doubles(2, 2, 4)
    changes = [
        lambda: None,
        cell.eval,
        lambda: config.rates.insert(0, 0.7),
        lambda: setattr(cell.settings, "gain", 3.0),
        lambda: monkeypatch.setitem(globals(), "LEAK", 0.25),
        lambda: setattr(cell.right, "weight", nn.Parameter(doubles(4, 4))),
        lambda: cell.left.register_forward_hook(lambda _, given, y: -y),
    ]
    for change in changes:
        change()
        shift = doubles(4)
        with torch.no_grad():
            assert_all_close(layer(x)[:1], loop(cell, x, None)[:1])
    assert len(layer._traces.entries) == len(changes) - 2  # After its first change, the scale is an input.


def test_a_change_inside_a_static_object_traces_again():
    layer, x = Recurrent(lambda x, state, config: (config.gain * x, state)), doubles(2, 2, 4)
    config = types.SimpleNamespace()
    for gain in (2, 3):
        config.gain = gain
        assert_all_close(layer(x, (), static=(config,))[:1], [gain * x])


def test_a_method_of_a_module_is_a_cell_and_follows_its_copy():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.decay, self.layer = nn.Parameter(doubles(4)), Recurrent(functools.partial(self.step, gain=2))

        def step(self, x, state, gain):
            return x, (gain * x + self.decay * state[0],)

    first, x, state = Net(), doubles(3, 2, 4), (doubles(2, 4),)
    for net in (first, copy.deepcopy(first)):
        expected = with_gradients(loop(net.layer.cell, x, state), net.decay)
        assert_all_close(with_gradients(net.layer(x, state), net.decay), expected)


def test_a_parametrized_weight_is_computed_by_torch():
    linear = parametrizations.orthogonal(nn.Linear(4, 4))
    check_cell(Update(lambda cell, x, h: (x + cell.linear(h)).tanh(), linear=linear), doubles(5, 2, 4))


REFUSED = {
    "generator=": lambda cell, x, h: x + torch.randn(4, generator=torch.default_generator),
    "poisson": lambda cell, x, h: x + torch.poisson(h.abs()),
    "item": lambda cell, x, h: x * h.sum().item(),
    "bool": lambda cell, x, h: x if h.sum() > 0 else h,
    "numpy": lambda cell, x, h: torch.tensor(h.numpy()),
    "'norm.num_batches_tracked'": lambda cell, x, h: cell.norm(x + h),
    "'ones'": lambda cell, x, h: x + cell.ones.add_(1),
    "linalg_inv": lambda cell, x, h: x + torch.linalg.inv(h.T @ h)[0],
    "unique": lambda cell, x, h: x + h.unique().sum(),
    ".data": lambda cell, x, h: setattr(h, "data", h.sign()),
    "grad": lambda cell, x, h: torch.autograd.grad((z := h.detach().requires_grad_()).tanh().sum(), z)[0],
    "torch.func": lambda cell, x, h: torch.vmap(torch.mul)(x, h),
    "derivative": lambda cell, x, h: torch.func.grad(torch.sum)(h),
}


def test_a_python_counter_counts_the_steps():
    calls = 0

    def cell(x, state, scaled):
        nonlocal calls
        calls += 1
        return x * calls if scaled else x, state

    x = doubles(5, 2, 4)
    assert Recurrent(cell)(x, (), static=False)[0].equal(x)
    assert Recurrent(cell)(x, (), static=True)[0].equal(x * torch.arange(6, 11).view(5, 1, 1))


def test_a_list_that_the_next_step_reads_is_that_of_the_loop():
    cell = Update(lambda cell, x, h: cell.history.append(x) or sum(cell.history[-2:]), history=[])
    x = doubles(5, 2, 4)
    assert Recurrent(cell)(x)[0].equal(torch.cat([x[:1], x[:-1] + x[1:]]))


@pytest.mark.parametrize("name", REFUSED)
def test_a_cell_that_cannot_be_traced_is_refused_by_its_op_and_line(name):
    cell = Update(REFUSED[name], norm=nn.BatchNorm1d(4))
    with pytest.raises(recurro.UnsupportedError) as error:
        Recurrent(cell)(doubles(5, 2, 4))
    path, line = re.escape(__file__), REFUSED[name].__code__.co_firstlineno
    what, why = re.fullmatch(
        rf"cannot trace (.*) at {path}:{line} \(line {line}: .*,\): (.*)", str(error.value)
    ).groups()
    assert name in what + why
    assert cell.ones.eq(1).all() and not cell.norm.num_batches_tracked


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda layer, x: layer(x[0, 0]), recurro.InputError, "a time axis and a batch axis"),
        (lambda layer, x: layer(x, lengths=[6, 1]), recurro.InputError, "from 0 to 5, got 6"),
        (lambda layer, x: layer(x, lengths=[1]), recurro.InputError, "one for each of 2 rows"),
        (lambda layer, x: layer(x, lengths=[1.0, 2.0]), recurro.InputError, "expected integers"),
        (lambda layer, x: layer((x, x[1:])), recurro.InputError, "sequences of one length"),
        (lambda layer, x: layer(x[..., :3]), RuntimeError, "broadcast|must match"),
        (lambda layer, x: layer(x, static=x.numpy(force=True)), recurro.InputError, "static: .* NumPy"),
        (lambda layer, x: layer.explain(), recurro.InputError, "call the layer first"),
        (lambda _, x: Recurrent(lambda x, s: (x + s[0], s))(x), recurro.InputError, "no initial_state"),
        (lambda _, x: Recurrent(lambda x, s: x)(x, ()), recurro.ModelError, r"must return \(y_t, state\)"),
        (lambda _, x: Recurrent(lambda x, s: (x, (x,)))(x, (x,)), recurro.ModelError, "keep its shapes"),
        (lambda _, x: Recurrent(lambda x, s: (x, s))(x, (x[0], 0)), recurro.InputError, "got a Python int"),
        (lambda _, x: Recurrent(lambda x, s: (Box(y=x), s))(x, ()), recurro.ModelError, "SimpleNamespace"),
        (lambda _, x: Recurrent(lambda x, s: (x.sum(), s))(x, (), [1, 2]), recurro.InputError, "batch of 2"),
        (lambda _, x: Recurrent(nn.LSTMCell(4, 4))(x, (x[0],)), recurro.InputError, r"expected \(h, c\)"),
        (lambda _, x: Recurrent(nn.GRU(4, 4)), recurro.InputError, "such as GRUCell"),
        (lambda _, x: Recurrent(Update), recurro.InputError, "the class Update itself"),
    ],
)
def test_a_bad_call_is_refused_and_logs_nothing(call, error, words, capfd):
    with pytest.raises(error, match=words):
        call(Recurrent(Update(lambda _, x, h: x + h)), doubles(5, 2, 4))
    assert capfd.readouterr().err == ""
