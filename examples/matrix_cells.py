"""Seven cells with heads or matrix states, for `recurro.torch.Recurrent`. Each is one step of its paper.

In the equations, b is the batch, h a head, k a key's channel and v a value's.
"""

import math

import torch
from torch import Tensor, einsum, nn
from torch.nn.functional import logsigmoid, normalize, rms_norm, silu, softplus

from cells import State


class InHeads(nn.Module):
    """Has the product with the input, and a state of zeros: by default a square matrix for each head."""

    def __init__(self, inputs: int, hidden: int, heads: int, vectors: int, scalars: int = 0) -> None:
        super().__init__()
        if hidden % heads:
            raise ValueError(f"{hidden} units do not make {heads} heads")
        self.heads, self.size = heads, hidden // heads
        self.parts = [hidden] * vectors + [heads] * scalars
        self.from_x = nn.Linear(inputs, sum(self.parts))
        self.shapes: list[tuple[int, ...]] = [(heads, self.size, self.size)]

    def projected(self, x: Tensor) -> list[Tensor]:
        """The vectors [b, h, size], and then the scalars [b, h, 1]."""
        return [part.unflatten(1, (self.heads, -1)) for part in self.from_x(x).split(self.parts, 1)]

    def initial_state(self, batch: int) -> State:
        return tuple(self.from_x.weight.new_zeros(batch, *shape) for shape in self.shapes)


def outer(k: Tensor, v: Tensor) -> Tensor:
    return einsum("bhk,bhv->bhkv", k, v)


def read(s: Tensor, q: Tensor) -> Tensor:
    return einsum("bhkv,bhk->bhv", s, q)


def gated(y: Tensor, gate: Tensor) -> Tensor:
    """Normalises each head, gates it, and joins the heads."""
    return (rms_norm(y, y.shape[-1:], eps=1e-5) * gate).flatten(1)


class Mamba(nn.Module):
    """Gu and Dao, "Mamba", 2023. The state also has the inputs that the short convolution looks back on."""

    def __init__(self, inputs: int, hidden: int, states: int = 16, taps: int = 4) -> None:
        super().__init__()
        self.parts = [hidden, states, states]
        self.from_x, self.from_u = nn.Linear(inputs, 2 * hidden), nn.Linear(hidden, sum(self.parts))
        self.taps = nn.Parameter(torch.randn(taps, hidden) / taps**0.5)
        self.log_a = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(hidden, 1))
        self.step_bias = nn.Parameter(torch.linspace(-6, -2, hidden))
        self.skip = nn.Parameter(torch.ones(hidden))

    def initial_state(self, batch: int) -> State:
        return self.log_a.new_zeros(batch, *self.log_a.shape), self.taps.new_zeros(
            batch, *self.taps[1:].shape
        )

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        s, past = state
        u, z = self.from_x(x).chunk(2, 1)
        window = torch.cat([past, u[:, None]], 1)
        u = silu((self.taps * window).sum(1))
        step, b, c = self.from_u(u).split(self.parts, 1)
        step = softplus(step + self.step_bias)
        s = (-step[..., None] * self.log_a.exp()).exp() * s + (step * u)[..., None] * b[:, None]
        return ((s * c[:, None]).sum(2) + self.skip * u) * silu(z), (s, window[:, 1:])


class Mamba2(InHeads):
    """Dao and Gu, "Transformers are SSMs", 2024. Each head has one decay, and all share B and C."""

    def __init__(self, inputs: int, hidden: int, heads: int = 4, states: int = 32) -> None:
        super().__init__(inputs, hidden, heads, vectors=2, scalars=1)
        self.to_b_and_c, self.shapes = nn.Linear(inputs, 2 * states), [(heads, self.size, states)]
        self.log_a = nn.Parameter(torch.linspace(-3, 0, heads)[:, None])
        self.skip = nn.Parameter(torch.ones(heads, 1))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        (u, z, step), (b, c) = self.projected(x), self.to_b_and_c(x).chunk(2, 1)
        step = softplus(step)
        s = (-step * self.log_a.exp()).exp()[..., None] * state[0] + einsum("bhv,bk->bhvk", step * u, b)
        return gated(einsum("bhvk,bk->bhv", s, c) + self.skip * u, silu(z)), (s,)


class GLA(InHeads):
    """Yang et al., "Gated Linear Attention Transformers", 2023. Each channel of the keys has its own gate."""

    def __init__(self, inputs: int, hidden: int, heads: int = 4) -> None:
        super().__init__(inputs, hidden, heads, vectors=5)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        q, k, v, gate, r = self.projected(x)
        s = (logsigmoid(gate) / 16).exp()[..., None] * state[0] + outer(k, v)
        return gated(read(s, q), silu(r)), (s,)


class GatedDeltaNet(InHeads):
    """Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024. A write replaces what its key held."""

    def __init__(self, inputs: int, hidden: int, heads: int = 4) -> None:
        super().__init__(inputs, hidden, heads, vectors=4, scalars=2)
        self.log_a = nn.Parameter(torch.linspace(-3, 0, heads)[:, None])

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        q, k, v, r, step, beta = self.projected(x)
        q, k = normalize(silu(q), dim=-1), normalize(silu(k), dim=-1)
        s = (-softplus(step) * self.log_a.exp()).exp()[..., None] * state[0]
        s = s + outer(k, beta.sigmoid() * (v - read(s, k)))
        return gated(read(s, q), silu(r)), (s,)


class RWKV7(InHeads):
    """Peng et al., "RWKV-7 Goose", 2025. It removes along one key and writes along another."""

    def __init__(self, inputs: int, hidden: int, heads: int = 4) -> None:
        super().__init__(inputs, hidden, heads, vectors=6)
        self.shift, self.shapes = nn.Parameter(torch.rand(inputs)), [*self.shapes, (inputs,)]
        self.removal, self.rate, self.bonus = (nn.Parameter(torch.rand(heads, self.size)) for _ in range(3))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        s, previous = state
        r, k, v, w, a, g = self.projected(x + self.shift * (previous - x))
        w, a = (-math.exp(-0.5) * w.sigmoid()).exp(), a.sigmoid()
        removed, k = normalize(k * self.removal, dim=-1), k * (1 + self.rate * (a - 1))
        s = w[..., None] * s - outer(a * removed, read(s, removed)) + outer(k, v)
        return gated(read(s, r) + (r * self.bonus * k).sum(2, keepdim=True) * v, g.sigmoid()), (s, x)


class MLSTM(InHeads):
    """Beck et al., "xLSTM", 2024. The stabiliser `m` keeps the exponential input gate from overflowing."""

    def __init__(self, inputs: int, hidden: int, heads: int = 4) -> None:
        super().__init__(inputs, hidden, heads, vectors=4, scalars=2)
        self.shapes += [(heads, self.size), (heads, 1)]

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        c, n, m = state
        q, k, v, o, log_i, f = self.projected(x)
        log_f = logsigmoid(f + 3) + m
        m = torch.maximum(log_f, log_i)
        f, k = (log_f - m).exp(), (log_i - m).exp() * k / self.size**0.5
        c, n = f[..., None] * c + outer(k, v), f * n + k
        h = read(c, q) / torch.maximum((n * q).sum(2, keepdim=True).abs(), (-m).exp())
        return (o.sigmoid() * h).flatten(1), (c, n, m)


class SLSTMInHeads(InHeads):
    """Beck et al., "xLSTM", 2024. Each head has recurrent weights of its own."""

    def __init__(self, inputs: int, hidden: int, heads: int = 4) -> None:
        super().__init__(inputs, hidden, heads, vectors=4)
        self.from_h = nn.Parameter(torch.randn(4, heads, self.size, self.size) / (2 * self.size) ** 0.5)
        self.shapes = [(heads, self.size)] * 4

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c, n, m = state
        sums = zip(self.projected(x), einsum("bhk,ghkv->gbhv", h, self.from_h), strict=True)
        log_i, f, z, o = (from_x + from_h for from_x, from_h in sums)
        log_f = logsigmoid(f) + m
        m = torch.where(n > 0, torch.maximum(log_f, log_i), log_i)
        i, f = (log_i - m).exp(), (log_f - m).clamp(max=0).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        h = o.sigmoid() * c / n
        return h.flatten(1), (h, c, n, m)


MATRIX_CELLS = {
    "Mamba": Mamba,
    "Mamba-2": Mamba2,
    "GLA": GLA,
    "gated DeltaNet": GatedDeltaNet,
    "RWKV-7": RWKV7,
    "mLSTM": MLSTM,
    "sLSTM in heads": SLSTMInHeads,
}
