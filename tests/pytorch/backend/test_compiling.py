"""What the back end does from call to call, in torch's modes, and with loops that it cannot take."""

import copy
import itertools

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from recurro.compiler.training import derivative  # noqa: E402
from recurro.errors import InputError, UnsupportedError  # noqa: E402
from support.compiled_loops import check, compiled, logged  # noqa: E402

H = 4
slow = pytest.mark.slow


class Net(nn.Module):
    def __init__(self, step=lambda net, x, h: net.cell(x, h)):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.norm, self.step, self.tau = nn.GRUCell(H, H), nn.BatchNorm1d(H), step, 1.0

    def forward(self, x):
        h, ys = x.new_zeros(x.shape[1], H), []
        for x_t in x:
            ys.append(h := self.step(self, x_t, h))
        return torch.stack(ys), h


def frames(steps=8, batch=3, dtype=torch.float32):
    return torch.randn(
        steps, batch, H, generator=torch.Generator().manual_seed(steps), dtype=dtype
    ).requires_grad_()


@pytest.fixture
def compilations(monkeypatch):
    made, code = [], derivative.PassGraphs.code
    monkeypatch.setattr(derivative.PassGraphs, "code", lambda *args: made.append(0) or code(*args))
    return made


def test_a_new_length_reuses_the_kernels(compilations):
    net = Net(lambda net, x, h: net.cell(x, h) * 0.75)
    fast = compiled(copy.deepcopy(net))
    for steps in (5, 9, 4):
        assert check(net, frames(steps), fast=fast).scans == [steps]
        assert len(compilations) == 2


@slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_batch_that_changes_is_traced_once_more_at_most(dynamic):
    net = Net(lambda net, x, h: net.cell(x.view(x.size(0), -1), h) + torch.ones(h.shape[0], 1) / len(h))
    fast = compiled(copy.deepcopy(net), dynamic=dynamic)
    scans = [check(net, frames(6, batch), fast=fast).scans for batch in (3, 5, 7, 2)]
    assert scans == [[6], [] if dynamic else [6], [], []]


@slow
def test_a_size_that_the_step_fixes_gets_its_own_kernels():
    net = Net(lambda net, x, h: net.cell(x, h).roll(1, 0) + x.unfold(0, 2, 1).sum((0, 2)))
    fast = compiled(copy.deepcopy(net), dynamic=True)
    assert [check(net, frames(6, batch), fast=fast).warnings for batch in (3, 5, 7)] == [[]] * 3


def test_a_number_that_keeps_changing_stops_compiling(compilations):
    net = Net(lambda net, x, h: (net.cell(x, h) / net.tau).clamp(max=1 - net.tau / 2))
    twin, counts = copy.deepcopy(net), []
    fast = compiled(twin)
    for tau in (1.0, 0.9, 0.8, 0.7):
        net.tau = twin.tau = tau
        assert not check(net, frames(4), fast=fast).warnings
        counts.append(len(compilations))
    assert counts[1] == counts[-1] > 0


class Spike(torch.autograd.Function):
    slope = 2.0

    @staticmethod
    def forward(ctx, v, height):
        ctx.save_for_backward(v)
        ctx.height = height
        out = torch.zeros_like(v)
        out[v > 0] = 1.0
        return out

    @staticmethod
    def backward(ctx, g):
        return ctx.height * g.clone() / (Spike.slope * ctx.saved_tensors[0].abs() + 1.0) ** 2, None


@slow
def test_a_function_follows_its_numbers_and_those_of_its_class(monkeypatch, compilations):
    net, counts = Net(lambda net, x, h: net.cell(x, h) - Spike.apply(h + x, net.tau)), []
    twin = copy.deepcopy(net)
    fast = compiled(twin)
    for slope, tau in ((2.0, 1.0), (3.0, 1.0), (3.0, 0.9), (3.0, 0.8)):
        monkeypatch.setattr(Spike, "slope", slope)
        net.tau = twin.tau = tau
        assert not check(net, frames(5), fast=fast).warnings
        counts.append(len(compilations))
    assert counts[2] == counts[3] > 0


def test_draws_are_new_at_each_step_and_follow_the_seed():
    fast = compiled(Net(lambda net, x, h: nn.functional.dropout(x, 0.5) + 0 * h + 0 * torch.randn(H)))
    x = torch.ones(8, 64, H, requires_grad=True)
    with logged() as log:
        first, again, other = (torch.manual_seed(seed) and fast(x)[0] for seed in (0, 0, 1))
    assert log == ([8], []) and torch.equal(first, again) and not torch.equal(first, other)
    assert len(first.flatten(1).unique(dim=0)) == 8 and abs(first.mean() - 1) < 0.1
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda net, x, h: torch.fft.irfft(torch.fft.rfft(net.cell(x, h))), "cannot trace"),
        pytest.param(lambda net, x, h: net.norm(net.cell(x, h)), "batch_norm writes to memory", marks=slow),
        pytest.param(lambda net, x, h: net.cell(x, h if h.sum() > 0 else -h), "breaks its graph", marks=slow),
        pytest.param(
            lambda net, x, h: torch.utils.checkpoint.checkpoint(net.cell, x, h, use_reentrant=False),
            "checkpoint",
            marks=slow,
        ),
    ],
)
def test_a_loop_that_cannot_be_taken_runs_unchanged_and_one_line_says_why(step, reason):
    log = check(Net(step), frames())
    assert not log.scans and len(log.warnings) == 1
    assert reason in log.warnings[0] and "test_compiling.py" in log.warnings[0]


@slow
def test_an_op_beside_the_cycle_is_all_that_stays_with_torch():
    log = check(Net(lambda net, x, h: net.cell(net.norm(x), h)), frames())
    assert log.scans == [8] and len(log.warnings) == 1


@pytest.mark.parametrize(("size", "scans"), [pytest.param(200, [4], marks=slow), (300, [])])
def test_a_long_sort_stays_with_torch(size, scans):
    def loop(h):
        for _ in range(4):
            h = (h * 3).sin().sort()[0].flip(0)
        return h

    with torch.no_grad():
        log = check(loop, torch.linspace(0, 1, size))
    assert (
        log.scans == scans
        and all("sort is faster" in x for x in log.warnings)
        and len(log.warnings) != len(scans)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("edges", "scans"), [(100, [4]), (1000, [])])
def test_so_do_many_scattered_indices_on_a_gpu(edges, scans):
    def loop(h, start, end):
        for _ in range(4):
            h = h.index_add(0, end, h[start] * 0.01).tanh()
        return h

    start, end = torch.randint(50, (2, edges), device="cuda")
    assert check(loop, torch.randn(50, H, device="cuda", requires_grad=True), start, end).scans == scans


@slow
def test_a_state_that_grows_is_reported():
    def attend(x):
        seen = x[:1]
        for x_t in x:
            seen = torch.cat([seen, (x_t * seen.mean(0))[None]])
        return seen

    log = check(attend, frames())
    assert not log.scans and "differ from each other" in log.warnings[0]


@slow
def test_a_write_after_the_loop_reaches_the_tensor_that_the_steps_took_views_of():
    def loop(x, shared):
        h, view = x[0], shared
        for x_t in x:
            h = (h + x_t + (view := view.t().t())).tanh()
        view.zero_()
        return h

    assert check(loop, frames(), torch.ones(3, H)).scans == [8]


@slow
@pytest.mark.parametrize("ask", [torch.Tensor.retain_grad, lambda h: h.register_hook(lambda g: g)])
def test_asking_for_the_gradient_of_one_step_is_an_error(ask):
    states = compiled(lambda x: list(itertools.accumulate(x, lambda h, x_t: (h * 2 + x_t).tanh())))(frames())
    torch.stack(states).sum().backward(retain_graph=True)
    ask(states[3])
    with pytest.raises(UnsupportedError, match="gradient of one step"):
        states[-1].sum().backward()


@slow
def test_so_is_a_hook_on_the_last_state_if_the_loss_also_reaches_it_through_the_stack():
    y, h = compiled(Net())(frames())
    h.retain_grad()
    h.sum().backward(retain_graph=True)
    assert torch.equal(h.grad, torch.ones_like(h))
    with pytest.raises(UnsupportedError, match="gradient of one step"):
        y.sum().backward()


@slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo breaks its graph at such a hook")
@pytest.mark.parametrize("hooked", [slice(None), slice(3, 4), slice(7, 8)])
def test_a_hook_within_the_graph_sees_the_whole_gradient(hooked):
    def loop(x):
        states = list(itertools.accumulate(x, lambda h, x_t: (h * 2 + x_t).sin().tanh().exp()))
        for h in states[hooked]:
            h.register_hook(lambda g: g.clamp(-0.1, 0.1))
        return torch.stack(states)

    check(loop, frames())


@slow
def test_powers_of_a_number_that_keeps_changing_stay_in_the_scan():
    def loop(x, gamma):
        h = x[0]
        for t, x_t in enumerate(x):
            h = gamma**t * (h + x_t).tanh()
        return h

    fast = compiled(loop)
    assert [check(loop, frames(), gamma, fast=fast) for gamma in (0.9, 0.8, 0.7)] == [([8], [])] * 2 + [
        ([], [])
    ]


@slow
def test_a_loop_that_fails_to_compile_runs_step_by_step(monkeypatch):
    def refuse(*_):
        raise UnsupportedError("it has no gradient")

    monkeypatch.setattr(derivative.PassGraphs, "code", refuse)
    (warning,) = check(Net(lambda net, x, h: net.cell(x, h) * 0.375), frames()).warnings
    assert warning.endswith("it has no gradient")


def test_layers_with_their_own_weights_are_no_loop():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(H, H), nn.Tanh()) for _ in range(9)))
    assert check(layers, frames()) == ([], [])


@slow
@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_gives_torchs_dtypes(is_inside):
    def step(net, x, h):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_inside):
            x = nn.functional.linear(x, net.cell.weight_ih[:H])
        return (x + nn.functional.linear(h, net.cell.weight_hh[:H])).tanh()

    with torch.autocast("cpu", torch.bfloat16, enabled=not is_inside):
        assert check(Net(step), frames(), tolerance=0.1) == ([8], [])


@slow
def test_float64_second_derivatives_are_torchs():
    def penalty(net, x):
        (slope,) = torch.autograd.grad(net(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *net.cell.parameters()])

    net, x = Net().double(), frames(dtype=torch.float64)
    torch.testing.assert_close(penalty(compiled(net), x), penalty(net, x))


@slow
def test_inference_mode_and_a_full_graph():
    with torch.inference_mode():
        assert check(Net(), frames().detach(), fast=compiled(Net(), fullgraph=True)) == ([8], [])


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_caller_may_write_to_the_results_before_the_backward_pass(device):
    def gradient(net):
        x = frames().detach().to(device).requires_grad_()
        y, h = net(x)
        return torch.autograd.grad(y.mul_(2).sum() + h.sum(), x)

    net = Net(lambda net, x, h: (x + h @ net.cell.weight_hh[:H]).tanh()).to(device)
    torch.testing.assert_close(gradient(compiled(net)), gradient(net))


@slow
def test_other_back_ends_still_break_at_torchs_layers():
    compiled(Net())
    with pytest.raises(Exception, match="RNN, GRU, or LSTM"):
        torch.compile(nn.Sequential(nn.GRU(H, H)), backend="eager", fullgraph=True)(frames(1))


@slow
def test_distributed_data_parallel_leaves_the_loop_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        net, twin = Net(), Net()
        with logged() as log:
            for each in (compiled(nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1)), twin):
                each(frames())[0].sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert log == ([8], [])
    torch.testing.assert_close(net.cell.weight_hh.grad, twin.cell.weight_hh.grad)


def test_a_mode_is_refused():
    with pytest.raises(Exception, match="takes no mode") as caught:
        compiled(Net(), mode="max-autotune")(frames())
    assert isinstance(caught.value.inner_exception, InputError)
