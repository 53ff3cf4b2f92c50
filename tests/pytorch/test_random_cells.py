"""A cell draws what torch would in distribution, anew at each step, and the same in both passes."""

import math

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from torch import distributions as d  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import recurro.torch  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.engine_cells import check_on_gpu, on_gpus  # noqa: E402
from support.torch_cells import (  # noqa: E402
    assert_all_close,
    check_cell,
    doubles,
    is_fused,
    loop,
    with_gradients,
)

slow = pytest.mark.slow
HALF = torch.tensor(0.5)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def scored(law):
    return (sample := law.sample()), law.log_prob(sample)


def filled(x, method, *arguments, dtype=None):
    return getattr(torch.empty_like(x, dtype=dtype), method)(*arguments)


def attention(x):
    return F.scaled_dot_product_attention(*[x.view(-1, 1, 2, 2)] * 3, dropout_p=0.4).flatten(1)


def stacked(x, layers=nn.LSTM(4, 4, 2, dropout=0.5)):  # noqa: B008
    return layers(x[None])[0][0]


#: Each takes rows of four numbers between 0 and 1, which are all alike.
LAWS = {
    "plain": lambda x: (F.dropout(x, 0.3), torch.rand_like(x), torch.randn(x.shape), torch.bernoulli(x)),
    "dropouts": lambda x: (
        F.dropout(x * 1, 0.8, inplace=True),
        F.dropout(x, 1.0),
        F.dropout1d(x.view(-1, 2, 2), 0.3).sum(2),
        F.dropout2d(x.view(-1, 2, 2, 1), 0.3).sum((2, 3)),
        F.alpha_dropout(x, 0.3, True),
        F.feature_alpha_dropout(x.view(-1, 2, 2), 0.3, True).sum(2),
        F.rrelu(x - 0.5, training=True),
    ),
    "within layers": lambda x: (attention(x), stacked(x)),
    "in place": lambda x: (
        filled(x, "uniform_", -1, 3),
        filled(x, "normal_", 1, 2),
        filled(x, "bernoulli_", 0.2),
        filled(x, "bernoulli_", x),
        filled(x, "exponential_", 3),
        filled(x, "geometric_", 0.3),
        filled(x, "cauchy_", 1, 2),
        filled(x, "log_normal_", 0.5, 0.2),
    ),
    "integers": lambda x: (
        torch.randint(5, x.shape),
        torch.randint(-1000, 7, x.shape),
        torch.randint(-(1 << 50), 1 << 45, x.shape),
        torch.randint_like(x, 3),
        torch.randint_like(x, 2, 9, dtype=torch.int32),
        filled(x, "random_", 3),
        filled(x, "random_", -2, 3),
        *(
            filled(x, "random_", dtype=dtype)
            for dtype in (torch.bool, torch.int8, torch.int64, torch.float32)
        ),
    ),
    "dtypes": lambda x: (
        *(torch.rand_like(x, dtype=dtype) for dtype in (torch.float64, torch.float16)),
        torch.randn_like(x, dtype=torch.float64),
        torch.view_as_real(torch.randn_like(x, dtype=torch.complex64)).flatten(1),
    ),
    "normal": lambda x: (
        torch.normal(x, 2),
        torch.normal(1, x),
        torch.normal(x, x),
        torch.normal(1, 2, x.shape),
    ),
    "classes": lambda x: (
        x.multinomial(1),
        x.multinomial(3),
        x.multinomial(5, True),
        (x - 0.1).multinomial(1),
    ),
    "gumbel_softmax": lambda x: (F.gumbel_softmax(x, 0.5), F.gumbel_softmax(x, hard=True).round()),
    "continuous": lambda x: (
        *scored(d.Normal(x, x)),
        d.Uniform(-x, x).rsample(),
        *scored(d.Laplace(x, 2)),
        *scored(d.Gumbel(x, 2)),
        *scored(d.RelaxedBernoulli(HALF, x)),
        *scored(d.RelaxedOneHotCategorical(HALF, x)),
    ),
    "discrete": lambda x: (
        *scored(d.Bernoulli(x)),
        *scored(d.Categorical(x)),
        *scored(d.OneHotCategorical(logits=x)),
        d.OneHotCategoricalStraightThrough(x).rsample().round(),
    ),
}


def assert_same_law(a, b):
    """Kolmogorov and Smirnov's test on each column, at a level of one in a million."""
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    a, b = (y.detach().flatten(0, 1).double().reshape(math.prod(y.shape[:2]), -1).T for y in (a, b))
    a, b = (y.contiguous().sort().values for y in (a, b))
    places = torch.cat([a, b], 1)
    places = places + 1e-5 * (places.abs() + 1)  # Equal values may be rounded differently.
    gaps = torch.searchsorted(a, places) - torch.searchsorted(b, places)
    assert gaps.abs().max() < math.sqrt(math.log(2e6) * a.shape[1])


@pytest.mark.parametrize("name", [x if x == "plain" else pytest.param(x, marks=slow) for x in LAWS])
def test_draws_have_the_distributions_of_torchs(name):
    x = torch.tensor([0.1, 0.3, 0.6, 0.9]).expand(20, 1000, 4)
    cell = lambda x, state: (LAWS[name](x), state)  # noqa: E731
    layer = Recurrent(cell)
    for got, expected in zip(layer(x, ())[0], loop(cell, x, ())[0], strict=True):
        assert_same_law(got, expected)
    assert layer._traces.obstacle is None


@slow
def test_a_permutation_is_new_at_each_step():
    y, _ = Recurrent(lambda x, state: (torch.randperm(3), state))(torch.zeros(3000, 1), ())
    orders, counts = y.unique(dim=0, return_counts=True)
    assert orders.sort().values.equal(torch.arange(3).expand(6, 3))
    assert (counts - 500).abs().max() < 100


def noisy(x, h, weight):
    """It also yields what it draws, of which nothing depends on a step's tensors."""
    mask, noise = F.dropout(torch.ones_like(h), 0.25), torch.randn_like(h)
    y, h = given_noise((x, mask, noise), h, weight)
    return (y, mask, noise), h


def given_noise(inputs, h, weight):
    x, mask, noise = inputs
    h = (x + h @ weight + noise).tanh() * mask
    return h, h


def operands(device="cpu", steps=6):
    shapes = (steps, 3, 8), (3, 8), (8, 8)
    return [torch.randn(shape, device=device).mul(0.3).requires_grad_() for shape in shapes]


def assert_follows_its_noise(results, inputs, lengths=None, reverse=False):
    (y, mask, noise), last = results
    x, h, weight = inputs
    expected = loop(given_noise, (x, mask.detach(), noise.detach()), h, lengths, (weight,), reverse)
    assert_all_close(with_gradients((y, last), inputs), with_gradients(expected, inputs), 1e-5)
    drawn = noise[noise != 0]
    assert len(drawn.unique()) == (noise.numel() if lengths is None else 8 * lengths.sum())


def test_the_backward_pass_sees_what_the_forward_pass_drew(native_device):
    layer, (x, h, weight) = Recurrent(noisy), operands(native_device)
    results = layer(x, h, static=weight)
    layer(x, h, static=weight)
    assert_follows_its_noise(results, [x, h, weight])
    assert is_fused(layer)


@slow
@pytest.mark.parametrize("reverse", [False, True])
def test_rows_with_lengths_draw_at_each_of_their_steps(native_device, reverse):
    (x, h, weight), lengths = operands(native_device), torch.tensor([6, 0, 3], device=native_device)
    results = Recurrent(noisy, reverse=reverse)(x, h, lengths, weight)
    assert_follows_its_noise(results, [x, h, weight], lengths, reverse)


@slow
def test_packed_rows_draw_without_being_padded(native_device):
    layer, (x, h, weight), lengths = Recurrent(noisy), operands(native_device), torch.tensor([2, 6, 3])
    ys, last = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), h, static=weight)
    assert layer._traces.program.key.startswith("packed")
    results = [pad_packed_sequence(y)[0] for y in ys], last
    assert_follows_its_noise(results, [x, h, weight], lengths.to(native_device))


@slow
def test_packed_rows_share_what_a_step_draws_for_all_rows():
    x = pack_padded_sequence(torch.zeros(6, 3, 8), torch.tensor([6, 4, 3]))
    y = pad_packed_sequence(Recurrent(lambda x, h: (h + torch.rand(8), x))(x, torch.zeros(3, 8))[0])[0]
    assert y[:3].eq(y[:3, :1]).all()
    assert len(y[:, 0].unique()) == 48


def test_steps_rows_units_nodes_and_calls_are_independent():
    layer = Recurrent(lambda x, state: (torch.stack([torch.randn_like(x), torch.randn_like(x)], -1), state))
    z = torch.stack([layer(torch.zeros(40, 30, 20), ())[0] for _ in range(4)])
    for axis in range(z.ndim):
        for moment in (z, (z * z - 1) / math.sqrt(2)):
            lines = moment.movedim(axis, 0).flatten(1)
            gaps = lines @ lines.T / lines.shape[1] - torch.eye(len(lines))
            assert gaps.fill_diagonal_(0).abs().max() < 5.5 / math.sqrt(lines.shape[1])
    assert abs(z.mean()) < 0.01
    assert abs(z.var() - 1) < 0.015


def test_a_seed_repeats_the_draws_whichever_way_a_call_takes(native_device):
    layer, (x, h, weight), runs = Recurrent(noisy), operands(native_device), []
    for _ in range(3):
        torch.manual_seed(1)
        runs.append([layer(x[:steps], h, static=weight)[0][2] for steps in (6, 6, 4, 6)])
    assert all(a.equal(b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))
    assert not runs[0][0].equal(runs[0][1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_again(native_device, reentrant):
    layer, inputs = Recurrent(noisy), operands(native_device)
    for _ in range(3):
        y, mask, noise = checkpoint(
            lambda x, h, w: layer(x, h, static=w)[0], *inputs, use_reentrant=reentrant
        )
        y.sum().backward()
        expected = loop(given_noise, (inputs[0], mask.detach(), noise.detach()), inputs[1], None, inputs[2:])
        assert_all_close([x.grad for x in inputs], torch.autograd.grad(expected[0].sum(), inputs), 1e-5)
        for x in inputs:
            x.grad = None


@slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_draws_anew_in_each_call(native_device, backend):
    layer, (x, h, weight) = Recurrent(noisy), operands(native_device)
    twice = torch.compile(lambda: [layer(x, h, static=weight) for _ in "ab"], backend=backend, fullgraph=True)
    torch.manual_seed(1)
    calls = [twice(), twice()]
    assert len(torch.stack([y[2] for call in calls for y, _ in call]).unique()) > 3 * x.numel()
    torch.manual_seed(1)
    assert twice()[1][0][2].equal(calls[0][1][0][2])
    assert_follows_its_noise(calls[1][0], [x, h, weight])


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    layer, inputs = Recurrent(noisy), operands("cuda")
    graphed = torch.cuda.make_graphed_callables(
        lambda x, h, w: layer(x, h, static=w), tuple(operands("cuda"))
    )
    before = graphed(*inputs)[0][2].clone()
    results = graphed(*inputs)
    assert not results[0][2].equal(before)
    assert_follows_its_noise(results, inputs)


class WorldModel(nn.Module):
    """Dreamer's recurrent state-space model, whose latent is several classes."""

    def __init__(self, width):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(16, width), nn.LayerNorm(width), nn.SiLU())
        self.gru = nn.GRUCell(width, width)
        self.prior, self.posterior = nn.Linear(width, 16), nn.Linear(width + 3, 16)

    def initial_state(self, batch):
        return tuple(self.prior.bias.new_zeros(batch, n) for n in (self.prior.in_features, 16))

    def law(self, logits):
        probabilities = 0.99 * logits.unflatten(-1, (4, 4)).softmax(-1) + 0.01 / 4
        return d.Independent(d.OneHotCategoricalStraightThrough(probs=probabilities), 1)

    def forward(self, x, state, given=False):
        h = self.gru(self.mix(state[1]), state[0])
        prior, posterior = self.law(self.prior(h)), self.law(self.posterior(torch.cat([h, x[:, :3]], -1)))
        probabilities = posterior.base_dist.probs.flatten(1)
        z = x[:, 3:] + (probabilities - probabilities.detach()) if given else posterior.rsample().flatten(1)
        return (z, d.kl_divergence(posterior, prior), posterior.log_prob(z.view(-1, 4, 4))), (h, z)


@slow
def test_a_world_model_is_fused_and_has_straight_through_gradients():
    cell, x = WorldModel(8).double(), doubles(7, 5, 3)
    layer, inputs = Recurrent(cell), [x, list(cell.parameters())]
    results = layer(x)
    expected = loop(cell, torch.cat([x, results[0][0].detach()], -1), None, static=(True,))
    assert_all_close(with_gradients(results, inputs), with_gradients(expected, inputs))
    assert is_fused(layer)


@on_gpus
def test_the_cuda_engine_fuses_draws_and_makes_the_same_numbers(any_device):
    layer, (x, h, weight) = Recurrent(noisy), operands()
    layer(x, h, static=weight)
    check_on_gpu(layer)


@on_gpus
def test_the_cuda_engine_fuses_a_world_model(any_device):
    layer = Recurrent(WorldModel(8))
    layer(torch.randn(4, 2, 3))
    check_on_gpu(layer)


@slow
def test_reparameterised_samples_have_the_gradients_of_finite_differences():
    def cell(x, h):
        laws = d.Normal(h, x.exp()), d.Laplace(x, h.exp()), d.Gumbel(x, 1), d.RelaxedBernoulli(HALF, logits=h)
        h = (sum(law.rsample() for law in laws) + F.gumbel_softmax(h) + F.dropout(x)).tanh()
        return h, h

    layer = Recurrent(cell)
    assert torch.autograd.gradcheck(
        lambda *x: torch.manual_seed(1) and layer(*x), (doubles(3, 2, 2), doubles(2, 2))
    )


@slow
def test_one_pick_in_each_row_is_fused_and_checked():
    def cell(inputs, h):
        x, index = inputs
        h = (h + x).tanh().scatter(1, index, 0.5).scatter_add(1, 3 - index, x[:, :1])
        return h.gather(1, index), h

    x, index = doubles(5, 3, 4), torch.randint(4, (5, 3, 1))
    layer = check_cell(cell, (x, index), doubles(3, 4))
    assert is_fused(layer)
    with pytest.raises(recurro.InputError):
        layer((x, index + 4), doubles(3, 4))


class Remembering(nn.Module):
    def __init__(self, once):
        super().__init__()
        self.once, self.noise = once, None

    def forward(self, x, state):
        if self.noise is None or not self.once:
            self.noise = torch.rand(3, 8)
        return x + self.noise, state


@pytest.mark.parametrize("once", [True, pytest.param(False, marks=slow)])
def test_a_draw_that_the_cell_keeps_is_the_one_that_it_used(once):
    cell = Remembering(once)
    y, _ = Recurrent(cell)(torch.zeros(6, 3, 8), ())
    assert y[-1].equal(cell.noise)
    assert len(y.unique()) == (24 if once else 144)


def test_a_rate_that_torch_refuses_is_refused():
    with pytest.raises(RuntimeError, match="lambda > 0"):
        Recurrent(lambda x, state: (filled(x, "exponential_", -1), state))(torch.zeros(6, 3, 8), ())


def test_an_export_that_draws_is_refused(tmp_path):
    with pytest.raises(recurro.UnsupportedError, match="it is random"):
        recurro.torch.export(Recurrent(Noise()), (torch.zeros(6, 3, 8),), tmp_path / "net.onnx")


class Noise(nn.Module):
    def initial_state(self, batch):
        return ()

    def forward(self, x, state):
        return x + torch.randn_like(x), state


class Firing(torch.autograd.Function):
    forward = staticmethod(lambda context, x: torch.bernoulli(x))
    backward = staticmethod(lambda context, gradient: gradient * torch.rand_like(gradient))


@slow
def test_both_passes_of_a_function_may_draw():
    x = torch.full((20, 1000, 2), 0.3, requires_grad=True)
    cell = lambda x, state: (Firing.apply(x), state)  # noqa: E731
    got, expected = Recurrent(cell)(x, ())[0], loop(cell, x, ())[0]
    assert_same_law(got, expected)
    assert_same_law(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)))


@slow
def test_later_calls_of_a_cell_with_distributions_skip_its_check():
    layer = Recurrent(WorldModel(8))
    for _ in range(2):
        layer(torch.randn(4, 2, 3))
    assert layer._traces.repeats.known
