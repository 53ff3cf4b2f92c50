"""Cells with a matrix state, in many spellings and variants, and sequences for them.

A cell takes a dict: q, k and w along the keys, v along the values, the gates a, b and g along the keys, along
the values and for each head, and a rate beta for each head.
"""

import torch
from torch import einsum
from torch.nn.functional import logsigmoid, normalize, rms_norm, silu

CHUNKED, NOT_CHUNKED = [], {}


def chunked(cell):
    CHUNKED.append(cell)
    return cell


def stopped_by(words):
    def add(cell):
        NOT_CHUNKED[cell] = words
        return cell

    return add


def with_state(*shapes):
    """Each shape is spelled in the letters BHKV."""

    def add(cell):
        cell.shapes = shapes
        return cell

    return add


def drawn(cell, steps=21, batch=2, heads=3, keys=9, values=5, dtype=torch.float64):
    """The sequences and the first state. Some gates are 0, 1, negative or tiny."""
    torch.manual_seed(steps)
    sizes = {"B": batch, "H": heads, "K": keys, "V": values}

    def normal(*shape):
        return torch.randn(steps, batch, heads, *shape, dtype=torch.float64)

    def gate(*shape):
        usual = normal(*shape).uniform_(0.7, 1)
        odd = torch.tensor([0, 1, -0.9, 1.8e-35], dtype=torch.float64)[torch.randint(4, usual.shape)]
        return torch.where(torch.rand(usual.shape) < 0.1, odd, usual)

    x = {"q": normal(keys), "v": normal(values), "a": gate(keys), "b": gate(values), "g": gate()}
    x |= {name: normalize(normal(keys), dim=-1) for name in "kw"} | {"beta": normal().sigmoid()}
    state = [torch.randn([sizes[n] for n in shape]) for shape in getattr(cell, "shapes", ["BHKV"])]
    x, state = (
        {n: y.to(dtype).requires_grad_() for n, y in x.items()},
        [y.to(dtype).requires_grad_() for y in state],
    )
    return x, tuple(state) if state[1:] else state[0]


def outer(k, v):
    return k[..., :, None] * v[..., None, :]


def read(q, s):
    return einsum("bhk,bhkv->bhv", q, s)


def whole(g):
    return g[..., None, None]


@chunked
def no_gate(x, s):
    s = s + outer(x["k"], x["v"])
    return read(x["q"], s), s


@chunked
def head_gate(x, s):
    s = torch.lerp(outer(x["k"], x["v"]), s, whole(x["g"]))
    return read(x["q"], s), s


@chunked
def constant_gates(x, s):
    return no_gate(x, whole(torch.tensor([0.5, 0.9, 0.99], dtype=s.dtype, device=s.device)) * s)


@chunked
def keys_that_heads_share(x, s):
    s = whole(x["g"].exp() / 3) * s + einsum("bh,bk,bhv->bhkv", x["beta"], x["k"][:, 0], x["v"])
    return einsum("bk,bhkv->bhv", x["q"][:, 0], s) + 2 * x["v"], s


@chunked
def gla(x, s):
    s = x["a"][..., None] * s + outer(x["k"], x["v"])
    return (x["q"][..., None] * s).sum(-2) / 2, s


@chunked
def transposed(x, s):
    turned = s.mT * x["a"][..., None, :] + x["v"][..., None] @ x["k"][..., None, :]
    return (turned @ x["q"][..., None]).squeeze(-1), turned.mT


@chunked
def heads_in_the_batch(x, s):
    keys, values = x["k"].flatten(0, 1)[..., None], x["v"].flatten(0, 1)[:, None]
    flat = torch.baddbmm(s.flatten(0, 1) * x["g"].reshape(-1, 1, 1), keys, values)
    return torch.bmm(x["q"].flatten(0, 1)[:, None], flat).view(len(s), -1), flat.view(s.shape)


@chunked
@with_state("BKV")
def no_heads(x, s):
    s = x["a"][:, 0, :, None] * s + outer(x["k"][:, 0], x["v"][:, 0])
    return einsum("bk,bkv->bv", x["q"][:, 0], s), s


@chunked
def gates_on_both_sides(x, s):
    return no_gate(x, outer(x["a"], x["b"]) * s)


@chunked
def one_exp_for_both_sides(x, s):
    return no_gate(x, (-x["a"].square()[..., None] - x["b"].square()[..., None, :]).exp() * s)


@chunked
def delta(x, s):
    s = s + outer(x["k"], x["beta"][..., None] * (x["v"] - read(x["k"], s)))
    return read(x["q"], s), s


@chunked
def gated_delta(x, s):
    return delta(x, s * whole(x["g"]))


@chunked
def delta_with_key_gates(x, s):
    return delta(x, s * x["a"][..., None])


@chunked
def delta_with_value_gates(x, s):
    return delta(x, s * x["b"][..., None, :])


@chunked
def delta_with_a_rate_for_each_value(x, s):
    s = s + outer(x["k"], x["b"] * (x["v"] - read(x["k"], s)))
    return read(x["q"], s), s


@chunked
def householder(x, s):
    k, beta = x["k"], whole(x["beta"])
    reflection = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device) - beta * outer(k, k)
    s = reflection @ torch.diag_embed(x["a"]) @ s + beta * outer(k, x["v"])
    return read(x["q"], s), s


@chunked
@with_state("BHVK")
def rwkv7(x, s):
    removal = -x["k"][..., None] @ (x["k"] * x["a"].sigmoid())[..., None, :]
    s = s * x["a"][..., None, :] + s @ removal + outer(x["v"], x["w"])
    return (s @ x["q"][..., None])[..., 0], s


@chunked
def rwkv6(x, s):
    new = outer(x["k"], x["v"])
    return read(x["q"], s + x["w"][..., None] * new), x["a"][..., None] * s + new


@chunked
def two_deltas_in_turn(x, s):
    return delta(x | {"k": x["w"], "v": x["b"]}, gated_delta(x, s)[1])


@chunked
def two_deltas_at_once(x, s):
    keys, values = torch.stack([x["k"], x["w"]], -1), torch.stack([x["v"], x["b"]], -2)
    s = whole(x["g"]) * s + keys @ (values - keys.mT @ s) / 2
    return read(x["q"], s), s


@chunked
def resets(x, s):
    return gated_delta(x, torch.where(whole(x["beta"] > 0.7), 0, s))


@chunked
def skips_steps(x, s):
    y, following = gated_delta(x, s)
    return y, torch.where(whole(x["beta"] > 0.7), s, following)


@chunked
def reads_both_sides(x, s):
    y, s = gla(x, s)
    return torch.cat([y, einsum("bhkv,bhv->bhk", s, x["b"])], -1), s


@chunked
def grouped_queries(x, s):
    s = gla(x, s)[1]
    return (torch.stack([x["q"], x["w"], x["a"]], -2) @ s).flatten(2).tanh(), s


@chunked
def norms_that_are_nan_at_zero(x, s):
    k = silu(x["w"])
    y, s = delta(x | {"k": k / k.norm(dim=-1, keepdim=True)}, s)
    return rms_norm(y, y.shape[-1:], eps=0) * x["b"], s


@chunked
@with_state("BHKV", "BHK", "BH")
def mlstm(x, state):
    c, n, m = state
    log_f = logsigmoid(x["g"]) + m
    m = torch.maximum(log_f, x["beta"])
    i, f = (x["beta"] - m).exp(), (log_f - m).exp()
    c, n = whole(f) * c + whole(i) * outer(x["k"], x["v"]), f[..., None] * n + i[..., None] * x["k"]
    return read(x["q"], c) / torch.maximum((n * x["q"]).sum(-1).abs(), (-m).exp())[..., None], (c, n, m)


@chunked
@with_state("BHKV", "BHVV")
def two_states_with_a_softmax_between(x, state):
    first = x["b"][..., None, :] * state[0] + outer(x["k"], 1 - x["b"])
    second = x["b"][..., None] * state[1] + outer(1 - x["b"], x["v"])
    return read(read(x["q"], first).softmax(-1), second), (first, second)


@chunked
@with_state("BHKV", "BHK", "BHV")
def trapezoid(x, state):
    y, s = no_gate(x, whole(x["g"]) * (state[0] + outer(*state[1:])))
    return y, (s, x["k"], x["v"])


@stopped_by("not linear: the state passes through tanh")
def squashed(x, s):
    return no_gate(x, s.tanh())


@stopped_by("not linear: the state is multiplied by itself")
def gated_by_its_own_read(x, s):
    return no_gate(x, s * read(x["k"] / 20, s)[..., None, :])


@stopped_by("not linear: the state passes through detach")
def truncated(x, s):
    return no_gate(x, s.detach())


@stopped_by("a gate for each element")
def longhorn(x, s):
    return no_gate(x, (1 - outer(x["k"].square(), x["b"])) * s)


@stopped_by("a gate for each element")
@with_state("BHK")
def min_gru(x, h):
    h = torch.lerp(x["k"], h, x["a"])
    return h, h


@stopped_by("multiplied by a full matrix")
def full_transition(x, s):
    return no_gate(x, outer(x["k"], x["w"]).sin() @ s)


@stopped_by("no outer product")
def full_update(x, s):
    s = s + outer(x["k"], x["v"]).sin()
    return read(x["q"], s), s


@stopped_by("over several axes, such as its heads")
def read_across_heads(x, s):
    s = no_gate(x, s)[1]
    return einsum("bhk,bhkv->bv", x["q"], s), s


@stopped_by("moves the state's elements")
@with_state("BHVV")
def turned_at_each_step(x, s):
    s = s.mT + outer(x["b"], x["v"])
    return read(x["b"], s), s


@stopped_by("the whole state of each step is yielded")
def yields_its_state(x, s):
    s = gla(x, s)[1]
    return s, s


@stopped_by("comes back through another state")
@with_state("BHKV", "BHV")
def output_fed_back(x, state):
    y, s = no_gate(x | {"v": state[1].tanh()}, state[0])
    return y, (s, y)
