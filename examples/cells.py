"""Five cells for `recurro.torch.Recurrent`. Each maps (x_t, state) to (y_t, state)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

State = tuple[Tensor, ...]


class Cell(nn.Module):
    """Has the product with the input, and a state of zeros."""

    def __init__(self, inputs: int, hidden: int, gates: int, states: int) -> None:
        super().__init__()
        self.hidden, self.states = hidden, states
        self.from_x = nn.Linear(inputs, gates * hidden)

    def initial_state(self, batch: int) -> State:
        return (self.from_x.weight.new_zeros(batch, self.hidden),) * self.states


class LayerNormLSTM(Cell):
    """Ba, Kiros and Hinton, "Layer Normalization", 2016."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden, gates=4, states=2)
        self.from_h = nn.Linear(hidden, 4 * hidden, bias=False)
        self.norm_x, self.norm_h, self.norm_c = (nn.LayerNorm(n * hidden) for n in (4, 4, 1))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = state
        i, f, g, o = (self.norm_x(self.from_x(x)) + self.norm_h(self.from_h(h))).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self.norm_c(c).tanh()
        return h, (h, c)


class SLSTM(Cell):
    """Beck et al., "xLSTM", 2024. The stabiliser `m` keeps the exponential gates from overflowing."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden, gates=4, states=4)
        self.from_h = nn.Linear(hidden, 4 * hidden, bias=False)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c, n, m = state
        log_i, f, z, o = (self.from_x(x) + self.from_h(h)).chunk(4, -1)
        log_f = logsigmoid(f) + m
        m = torch.where(n > 0, torch.maximum(log_f, log_i), log_i)
        i, f = (log_i - m).exp(), (log_f - m).clamp(max=0).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        h = o.sigmoid() * c / n
        return h, (h, c, n, m)


class MinGRU(Cell):
    """Feng et al., "Were RNNs All We Needed?", 2024."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden, gates=2, states=1)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        z, candidate = self.from_x(x).chunk(2, -1)
        h = (1 - z.sigmoid()) * state[0] + z.sigmoid() * candidate
        return h, (h,)


class IndRNN(Cell):
    """Li et al., "Independently Recurrent Neural Network", 2018."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden, gates=1, states=1)
        self.decay = nn.Parameter(torch.rand(hidden))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h = torch.relu(self.from_x(x) + self.decay * state[0])
        return h, (h,)


class PeepholeLSTM(Cell):
    """Gers and Schmidhuber, "Recurrent Nets that Time and Count", 2000."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden, gates=4, states=2)
        self.from_h = nn.Linear(hidden, 4 * hidden, bias=False)
        self.peep_i, self.peep_f, self.peep_o = (nn.Parameter(torch.randn(hidden) / 10) for _ in range(3))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = state
        i, f, g, o = (self.from_x(x) + self.from_h(h)).chunk(4, -1)
        c = (f + self.peep_f * c).sigmoid() * c + (i + self.peep_i * c).sigmoid() * g.tanh()
        h = (o + self.peep_o * c).sigmoid() * c.tanh()
        return h, (h, c)


CELLS = {
    "layer-norm LSTM": LayerNormLSTM,
    "sLSTM": SLSTM,
    "minGRU": MinGRU,
    "IndRNN": IndRNN,
    "peephole LSTM": PeepholeLSTM,
}


def looped(cell: nn.Module, x: Tensor, state: State | None = None) -> tuple[Tensor, State]:
    """What `Recurrent(cell)(x, state)` computes, as a loop in Python."""
    state, ys = state or cell.initial_state(x.shape[1]), []
    for x_t in x:
        y, state = cell(x_t, state)
        ys.append(y)
    return torch.stack(ys), state
