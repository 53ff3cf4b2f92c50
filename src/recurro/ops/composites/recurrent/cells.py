"""The equations of the standard cells, for ONNX's recurrent ops and for the trainable layers.

A step takes a `Cell`, one step of the input and the states, and gives the next states, h first. The input and
the states are [G, B, width], where G counts the directions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from recurro.ops.array import cast, split
from recurro.ops.builder import Tensor

Function: TypeAlias = Callable[[Tensor], Tensor]
CellStep: TypeAlias = Callable[..., list[Tensor]]


@dataclass(frozen=True)
class Cell:
    """The weights and options of one cell. Matrices are [G, depth, units], and vectors [G, 1, units]."""

    input: Tensor
    recurrent: Tensor
    input_bias: Tensor | None
    recurrent_bias: Tensor | None
    #: A letter for each gate, in the order of the weights' columns. ONNX and PyTorch differ in it.
    order: str
    #: A function for each place where the step applies one, in the order in which the step names them.
    activations: Sequence[Function]
    #: What a state goes through on its way into a product, such as rounding to 8 bits.
    rounded: Function
    #: An LSTM's weights from c to its gates i, f and o.
    peepholes: Sequence[Tensor] = ()
    #: Whether an LSTM's forget gate is 1 - i.
    couples_gates: bool = False
    projection: Tensor | None = None
    projection_bias: Tensor | None = None

    def gates(self, sums: Tensor, names: str) -> list[Tensor]:
        """Splits `sums` into the gates `names`, whose weights are the first columns."""
        parts = split(sums, len(names))
        return [parts[self.order.index(name)] for name in names]


def rnn_step(p: Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    (squash,) = p.activations
    return [squash(_plus(x @ p.input + p.rounded(h) @ p.recurrent, p.input_bias, p.recurrent_bias))]


def lstm_step(p: Cell, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    admit, keep, squash, show, emit = p.activations
    sums = _plus(x @ p.input + p.rounded(h) @ p.recurrent, p.input_bias, p.recurrent_bias)
    i, f, g, o = p.gates(sums, "ifgo")
    if p.peepholes:
        i, f = i + p.peepholes[0] * c, f + p.peepholes[1] * c
    c = (1 - admit(i) if p.couples_gates else keep(f)) * c + admit(i) * squash(g)
    h = show(o + p.peepholes[2] * c if p.peepholes else o) * emit(c)
    return [h if p.projection is None else _plus(p.rounded(h) @ p.projection, p.projection_bias), c]


def gru_step(p: Cell, x: Tensor, h: Tensor, attention: Tensor | None = None) -> list[Tensor]:
    """The classic GRU, whose reset gate applies before the product with the state."""
    reset, update, squash = p.activations
    to_gates, to_candidate = split(p.recurrent, [2 * h.shape[-1], h.shape[-1]])
    xr, xz, xn = p.gates(_plus(x @ p.input, p.input_bias, p.recurrent_bias), "rzn")
    hr, hz = p.gates(p.rounded(h) @ to_gates, "rz")
    return _mixed(update(xz + hz), h, squash(xn + p.rounded(reset(xr + hr) * h) @ to_candidate), attention)


def linear_before_reset_gru_step(
    p: Cell, x: Tensor, h: Tensor, attention: Tensor | None = None
) -> list[Tensor]:
    """PyTorch's GRU, whose reset gate applies after the product with the state."""
    reset, update, squash = p.activations
    xr, xz, xn = p.gates(_plus(x @ p.input, p.input_bias), "rzn")
    hr, hz, hn = p.gates(_plus(p.rounded(h) @ p.recurrent, p.recurrent_bias), "rzn")
    return _mixed(update(xz + hz), h, squash(xn + reset(xr + hr) * hn), attention)


def _mixed(z: Tensor, h: Tensor, candidate: Tensor, attention: Tensor | None) -> list[Tensor]:
    """A GRU's next state. With `attention`, it is an AUGRU's."""
    z = z if attention is None else (1 - cast(attention, z.dtype)) * z
    return [(1 - z) * candidate + z * h]


def _plus(total: Tensor, *biases: Tensor | None) -> Tensor:
    """Adds the biases that are present. They are summed first, which is then done outside the scan."""
    present = [bias for bias in biases if bias is not None]
    return total + sum(present[1:], present[0]) if present else total
