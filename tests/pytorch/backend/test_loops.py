"""Loops as people write them become scans, and give what they give in eager torch."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._higher_order_ops.associative_scan import associative_scan  # noqa: E402

import recurro.torch  # noqa: E402
from support.compiled_loops import check  # noqa: E402

T, B, H = 6, 3, 4
slow = pytest.mark.slow


class Net(nn.Module):
    def __init__(self, loop):
        super().__init__()
        torch.manual_seed(0)
        self.loop, self.w, self.head = loop, nn.Linear(H, H), nn.Linear(H, H)
        self.gru, self.lstm, self.ours = nn.GRUCell(H, H), nn.LSTM(H, H), recurro.torch.GRU(H, H)
        self.stack = nn.GRU(H, H, 2, batch_first=True)
        self.register_buffer("total", torch.zeros(B, H))

    def step(self, x, h):
        return torch.tanh(x + self.w(h))

    def forward(self, x, h):
        return self.loop(self, x, h)


LOOPS = []


def loop(*scans, quick=False):
    """Lists a loop, with the steps of the scans that it should become."""

    def add(function):
        LOOPS.append(pytest.param(function, list(scans), id=function.__name__, marks=() if quick else slow))

    return add


@loop(T, quick=True)
def stacked_along_two_axes(net, x, h):
    ys = []
    for x_t in x:
        ys.append(h := net.step(x_t, h))
    return torch.stack(ys), torch.stack(ys, dim=-1).view(-1), torch.cat(ys, 1), h


@loop(T)
def parts_of_the_list(net, x, h):
    ys = [h]
    for x_t in x.transpose(0, 1).unbind(1):
        ys.append(h := net.step(x_t, h))
    return (
        torch.stack(ys, 1),
        torch.stack(ys[3:-1], 1).view(-1),
        torch.stack(ys[:1:-1]),
        torch.stack(ys[::2]),
        ys[2],
    )


@loop(T)
def a_list_that_is_returned(net, x, h):
    ys = []
    for x_t in x.split(1):
        ys.append(h := net.step(x_t[0], h))
    return ys, [y.sum() for y in ys]


@loop(T, T, quick=True)
def two_directions(net, x, h):
    forward, backward, g = [], [], h
    for t in range(len(x)):
        forward.append(h := net.step(x[t], h))
    for t in reversed(range(len(x))):
        backward.insert(0, g := net.gru(x[t], g))
    return torch.stack([net.head(a * b) for a, b in zip(forward, backward, strict=True)])


@loop(T // 2)
def two_frames_a_step(net, x, h):
    ys = []
    for t in range(0, len(x), 2):
        h = net.step(x[t : t + 2].sum(0), h) + x[t + 1, :, :1]
        ys.append(h.expand(2, -1, -1) * 2)
    return torch.cat(ys)


@loop(T, quick=True)
def writes_into_out(net, x, h):
    out, other = torch.zeros(B, T + 1, H, device=x.device), x.new_empty(T, 2, B, H)
    for t in range(T):
        h = net.step(x[t], h)
        out[:, t + 1] = h
        other[T - 1 - t] = net.head(h)
    return out, other


@loop(T)
def copies_into_out(net, x, h):
    out = torch.empty_like(x)
    for t in range(T):
        h = net.step(x[t], h)
        out[t].copy_(h)
    return out.relu_()


@loop(T - 1)
def reads_its_own_output(net, x, h):
    out = x.clone()
    for t in range(1, T):
        out[t] = net.step(x[t], out[t - 1].clone())
    return out


@loop(T, quick=True)
def sums_in_place(net, x, h):
    loss, mean, h = 0, 0.5, h.clone()
    for x_t in x:
        h = net.w(h)
        h += x_t
        h = nn.functional.relu(h, inplace=True)
        loss += h.square().mean()
        mean = mean + h
        net.total.add_(h.detach())
    return loss, mean, net.total


@loop(T)
def writes_through_views_of_a_temporary(net, x, h):
    for x_t in x:
        gates = net.w(h) + x_t
        gates[:, :2].mul_(0.5)
        gates[:, 3] = 1
        h = gates.tanh()
    return h


@loop(T)
def an_input_that_changes_afterwards(net, x, h):
    scale = h.detach() + 1
    for x_t in x:
        h = net.step(x_t + scale, h)
    scale.mul_(3)
    return h, scale


@loop(T)
def numbers_that_follow_the_step(net, x, h):
    lengths = torch.tensor([2, T, 4], device=x.device)
    for t in range(T):
        new = net.step(x[t] * 0.9**t, h) / (t + 1)
        h = torch.where((t < lengths)[:, None], new, h)
    return h


@loop(T, quick=True)
def torchs_layer_a_step_at_a_time(net, x, h):
    state, ys = None, []
    for t in range(T):
        y, state = net.lstm(x[t : t + 1], state)
        state = tuple(part * (x[t, :, :1] < 1) for part in state)
        ys.append(y)
    return torch.cat(ys), state


@loop(T)
def stacked_layers_a_step_at_a_time(net, x, h):
    state, ys = None, []
    for x_t in x.transpose(0, 1).chunk(T, dim=1):
        y, state = net.stack(x_t, state)
        ys.append(y)
    return torch.cat(ys, dim=1), state


@loop(T)
def our_layer_a_step_at_a_time(net, x, h):
    state, ys = h[None], []
    for x_t in x:
        y, state = net.ours(x_t[None], state)
        ys.append(y)
    return torch.cat(ys), state


@loop(T)
def a_whole_layer_before_the_loop(net, x, h):
    for x_t in net.lstm(x)[0]:
        h = net.step(x_t, h)
    return h


@loop(T - 1, T)
def forced_and_then_fed_back(net, x, h):
    ys = []
    for t in range(T + 5):
        h = net.gru(x[t] if t < T else ys[-1], h)
        ys.append(net.head(h))
    return torch.stack(ys)


@loop(T)
def no_input_but_the_state(net, x, h):
    ys = []
    for _ in range(T):
        ys.append(h := net.w(h).sin())
    return torch.stack(ys).argmax(-1), ys[-1]


@loop(T - 1, quick=True)
def no_first_state(net, x, h):
    h, ys = None, []
    for x_t in x:
        ys.append(h := x_t.tanh() if h is None else net.step(x_t, h))
    return torch.stack(ys, 1)


@loop(T - 1)
def a_first_state_like_the_first_input(net, x, h):
    v = None
    for x_t in x:
        current = net.w(x_t)
        if v == None:  # noqa: E711
            v = torch.zeros_like(current)
            v.requires_grad = True
        v = 0.9 * v + current
    return v


@loop(T - 1)
def two_steps_back(net, x, h):
    ys = [h, h * 2]
    for x_t in x:
        ys.append(net.step(x_t, ys[-1]) - ys[-2])
    return ys[-1]


@loop(T)
def parts_without_gradients(net, x, h):
    seen = []
    for x_t in x:
        with torch.no_grad():
            seen.append(net.head(h))
        h = net.step(x_t * seen[-1], h) + h.detach()
    return h, torch.stack(seen), seen[-1]


@loop(T)
def a_state_that_is_transposed(net, x, h):
    h = h.t()
    for x_t in x:
        h = net.step(x_t, h.t()).t()
    return h.t().view(-1)


@loop(T)
def complex_numbers(net, x, h):
    z, turn, ys = h.new_zeros(B, H, dtype=torch.cfloat), torch.polar(h.sigmoid(), h), []
    for x_t in x:
        ys.append(z := turn * z + net.w(x_t))
    return torch.stack(ys).abs()


@loop(2 * T - 1)
def an_associative_scan(net, x, h):
    def combine(left, right):
        return left[0] * right[0], right[0] * left[1] + right[1]

    x = torch.cat([x, -x]).transpose(0, 1)
    return associative_scan(combine, (net.w(x).sigmoid(), x), -2, reverse=True, combine_mode="generic")[1]


@loop(T)
def gates_that_are_spread_out_for_all_steps(net, x, h):
    decay = torch.exp(-x.abs().transpose(0, 1)[..., None] * net.w.weight.abs()[None, None]).float()
    h = h[..., None] * net.w.bias
    for t in range(T):
        h = decay[:, t] * h + x[t, :, None]
    return h


@loop(T // 2, T // 2)
def chunks_under_checkpoints(net, x, h):
    def run(chunk, h):
        for x_t in chunk:
            h = net.step(x_t, h)
        return h

    for chunk in x.chunk(2):
        h = torch.utils.checkpoint.checkpoint(run, chunk, h, use_reentrant=False)
    return h


@loop(T)
def a_state_that_passes_back_no_gradient(net, x, h):
    g = h * 2
    for _ in range(T):
        h = g.detach() * 0.7
        g = h.t().contiguous().t()
    return h, g


@loop(T - 1)
def a_first_result_that_is_dropped(net, x, h):
    ys = []
    for t in range(T):
        h = net.step(x[t], h)
        ys.append(net.head(h) / t)
    return torch.stack(ys[1:])


@loop(T)
def only_the_last_result(net, x, h):
    for t in range(T):
        h = net.step(x[t], h)
        y = net.head(h) / t
    return y


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, slope):
        ctx.save_for_backward(v)
        ctx.slope = slope
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-1, 1) / (1 + ctx.slope * ctx.saved_tensors[0].abs()) ** 2, None


@loop(T, quick=True)
def a_surrogate_gradient(net, x, h):
    spikes = [Spike.apply(h, 2.0)]
    for x_t in x:
        h = 0.8 * h + x_t + net.w(spikes[-1])
        spikes.append(Spike.apply(h, 5.0))
    return torch.stack(spikes), h


@loop(T)
def a_surrogate_of_a_first_state_without_gradients(net, x, h):
    v = torch.zeros_like(h)
    for x_t in x:
        v = 0.8 * v + net.w(x_t) - Spike.apply(v - 0.1, 5.0)
    return v


def inputs(device="cpu"):
    torch.manual_seed(1)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((T, B, H), (B, H))]


@pytest.mark.parametrize(("function", "scans"), LOOPS)
def test_a_loop_becomes_scans_that_do_what_it_does(function, scans):
    log = check(Net(function), *inputs())
    assert log == (scans, [])


@slow
@pytest.mark.parametrize(("function", "scans"), LOOPS)
def test_so_it_does_without_gradients(function, scans):
    with torch.no_grad():
        assert check(Net(function), *inputs()) == (scans, [])


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "scans"), [pytest.param(*x.values, id=x.id) for x in LOOPS])
def test_so_it_does_on_a_gpu(function, scans):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert check(Net(function).cuda(), *inputs("cuda")) == (scans, [])
