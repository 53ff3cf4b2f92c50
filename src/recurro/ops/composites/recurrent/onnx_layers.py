"""ONNX's RNN, LSTM and GRU. Each is one scan over a cell, in whose body the first axis is the direction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.ops.array import bounded, cast, full, split, transpose, unsqueeze, where
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.ops.composite import Method, composite
from recurro.ops.composites.elementwise.arithmetic import clamp
from recurro.ops.composites.quantized.quantization import dequantize, dequantized, quantize
from recurro.ops.composites.recurrent import cells
from recurro.ops.composites.recurrent.gates import gate_functions
from recurro.ops.composites.recurrent.ragged import scan_real_steps, sparse_rows
from recurro.ops.control import scan
from recurro.ops.scaled import find_scaled

_REVERSE = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@composite("rnn", onnx="RNN", method=Method(results=("y", "y_h")))
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: Literal[0, 1] = 0,
    clip: float | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    state_scale: float | None = None,
    state_zero_point: int = 128,
) -> list[Tensor]:
    p = LayerOperands.of(x, w, r, bias, 1, hidden_size, direction, layout).quantizing(
        state_scale, state_zero_point
    )
    # ONNX's own default lists two names, whatever the direction.
    names = activations[:1] if len(activations) == 2 and p.groups == 1 else activations
    functions = gate_functions(names, ["tanh"], activation_alpha, activation_beta, p.groups)
    return p.run(cells.rnn_step, p.cell("h", _clipped(functions, clip)), sequence_lens, initial_h=initial_h)


@composite("lstm", onnx="LSTM", method=Method(results=("y", "y_h", "y_c")))
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: Literal[0, 1] = 0,
    clip: float | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    input_forget: bool = False,
    state_scale: float | None = None,
    state_zero_point: int = 128,
) -> list[Tensor]:
    p = LayerOperands.of(x, w, r, bias, 4, hidden_size, direction, layout).quantizing(
        state_scale, state_zero_point
    )
    gates = (activations, activation_alpha, activation_beta)
    return lstm_of(p, sequence_lens, initial_h, initial_c, peepholes, clip, *gates, input_forget)


def lstm_of(
    p: "LayerOperands",
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    clip: float | None,
    activations: Sequence[str],
    activation_alpha: Sequence[float],
    activation_beta: Sequence[float],
    input_forget: bool,
) -> list[Tensor]:
    defaults = ["sigmoid", "tanh", "tanh"]
    gate, squash, emit = gate_functions(activations, defaults, activation_alpha, activation_beta, p.groups)
    cell = p.cell("iofg", [*_clipped([gate, gate, squash, gate], clip), emit])
    if peepholes is not None:
        i, o, f = p.rows(peepholes, "the peepholes P", 3)
        cell = replace(cell, peepholes=(i, f, o))
    cell = replace(cell, couples_gates=input_forget)
    return p.run(cells.lstm_step, cell, sequence_lens, initial_h=initial_h, initial_c=initial_c)


@composite("gru", onnx="GRU", method=Method(results=("y", "y_h")))
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: Literal[0, 1] = 0,
    clip: float | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    linear_before_reset: bool = False,
    state_scale: float | None = None,
    state_zero_point: int = 128,
) -> list[Tensor]:
    p = LayerOperands.of(x, w, r, bias, 3, hidden_size, direction, layout).quantizing(
        state_scale, state_zero_point
    )
    defaults = ["sigmoid", "tanh"]
    gate, squash = gate_functions(activations, defaults, activation_alpha, activation_beta, p.groups)
    step = cells.linear_before_reset_gru_step if linear_before_reset else cells.gru_step
    return p.run(
        step, p.cell("zrn", _clipped([gate, gate, squash], clip)), sequence_lens, initial_h=initial_h
    )


@dataclass(frozen=True)
class LayerOperands:
    """A layer's checked operands: x [T, B, I], weights [G, I or H, gates * H], biases [G, 1, gates * H].

    The biases and the states have the dtype in which sums are kept.
    """

    x: Tensor
    input: Tensor
    recurrent: Tensor
    input_bias: Tensor
    recurrent_bias: Tensor
    hidden: int
    reverse: tuple[bool, ...]
    batch_first: bool
    #: What a state goes through on its way into a product.
    rounded: Callable[[Tensor], Tensor] = lambda h: h

    @staticmethod
    def of(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None,
        gates: int,
        hidden_size: int | None,
        direction: str,
        layout: int,
    ) -> "LayerOperands":
        reverse = _REVERSE.get(direction.lower())
        if reverse is None:
            raise ModelError(f"direction: expected one of {', '.join(_REVERSE)}, got {direction!r}")
        if not x.dtype.is_float:
            raise ModelError(f"X: expected floats, got dtype {x.dtype}")
        for name, operand in (("X", x), ("W", w), ("R", r)):
            if operand.rank != 3:
                raise ShapeError(f"{name}: expected rank 3, got shape {x.guards.show(operand.shape)}")
        groups, width = len(reverse), x.guards.fix(w.shape[2])
        hidden = x.guards.fix(r.shape[2]) if hidden_size is None else hidden_size
        if hidden < 1:
            raise ModelError(f"hidden_size: expected at least 1, got {hidden}")
        units, because = gates * hidden, f"for direction {direction} and hidden_size {hidden}"
        w = _expect(w, x, "W", (groups, units, width), because)
        r = _expect(r, x, "R", (groups, units, hidden), because)
        if bias is None:
            bias = full(x.builder, (groups, 2 * units), 0, x.dtype)
        input_bias, recurrent_bias = _rows(_expect(bias, x, "the bias B", (groups, 2 * units), because), 2)
        x = _expect(x, x, "X", (*x.shape[:2], width), "to match W")
        x = transpose(x, (1, 0, 2)) if layout else x
        w, r = (transpose(weights, (0, 2, 1)) for weights in (w, r))
        return LayerOperands(x, w, r, input_bias, recurrent_bias, hidden, reverse, bool(layout))

    @property
    def groups(self) -> int:
        return len(self.reverse)

    def quantizing(self, scale: float | None, zero_point: int) -> "LayerOperands":
        """Makes the state enter products as the uint8 round(h / scale) + zero_point, if there is a
        `scale`.
        """
        if scale is None:
            return self
        if not 0 < scale < math.inf or not 0 <= zero_point <= 255:
            raise ModelError(
                "the state's quantization: expected a positive scale and a zero point from 0 to 255, "
                f"got {scale} and {zero_point}"
            )
        constant = self.x.builder.constant
        step, zero = constant(scale, self.x.dtype.computed_as), constant(zero_point, DType.U8)
        return replace(self, rounded=lambda h: dequantize(quantize(h, step, zero), step, zero))

    def rows(self, operand: Tensor, name: str, count: int) -> list[Tensor]:
        """Splits an operand [G, count * H] into `count` of shape [G, 1, H]."""
        shape = (self.groups, count * self.hidden)
        return _rows(_expect(operand, self.x, name, shape, "for this direction and hidden_size"), count)

    def cell(self, order: str, activations: Sequence[cells.Function]) -> cells.Cell:
        weights = (self.input, self.recurrent, self.input_bias, self.recurrent_bias)
        return cells.Cell(*weights, order, activations, self.rounded)

    def run(
        self,
        equations: cells.CellStep,
        cell: cells.Cell,
        sequence_lens: Tensor | None,
        **initial: Tensor | None,
    ) -> list[Tensor]:
        """Runs the cell over X, and gives Y and the final states. The first state is the one that Y shows."""
        (steps, batch, width), dtype = self.x.shape, self.x.dtype
        states = [self._state(state, name) for name, state in initial.items()]
        own = self.lengths(sequence_lens)
        lengths = None if own is None else broadcast_to(own, (self.groups, batch))
        # A row of length 0 has zero final states.
        if lengths is not None:
            states = [where(unsqueeze(lengths, 2) > 0, state, 0) for state in states]
        elif states[0].guards.equal(steps, 0):
            states = [self._state(None, name) for name in initial]

        def step(states: list[Tensor], inputs: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            following = equations(cell, restored(*inputs), *states)
            return following, [cast(following[0], dtype)]

        x, restored = self._sequence()
        if own is not None and (rows := sparse_rows(sequence_lens, steps)):
            finals, y = scan_real_steps(step, states, x, own, rows, self.reverse)
        else:
            x = broadcast_to(unsqueeze(x, 1), (steps, self.groups, batch, width))
            finals, (y,) = scan(x.builder, step, states, [x], steps, reverse=self.reverse, lengths=lengths)
        finals = [cast(state, dtype) for state in finals]
        if self.batch_first:
            return [transpose(y, (2, 0, 1, 3)), *(transpose(state, (1, 0, 2)) for state in finals)]
        return [y, *finals]

    def _sequence(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Gives what the scan takes for X, and the function that makes floats of one step of it. Bytes stay
        bytes.
        """
        found = find_scaled(self.x)
        if found is None or not found.is_uniform([0]):
            return self.x, lambda x: x
        return found.codes, lambda codes: dequantized(codes, found.scale, found.zero, self.x.dtype)

    def _state(self, state: Tensor | None, name: str) -> Tensor:
        batch, wide = self.x.shape[1], self.x.dtype.computed_as
        if state is None:
            return full(self.x.builder, (self.groups, batch, self.hidden), 0, wide)
        shape = (batch, self.groups, self.hidden) if self.batch_first else (self.groups, batch, self.hidden)
        state = cast(_expect(state, self.x, name, shape, "for this direction, batch and hidden_size"), wide)
        return transpose(state, (1, 0, 2)) if self.batch_first else state

    def lengths(self, given: Tensor | None) -> Tensor | None:
        """Checks the rows' lengths, [B]. It gives None if every row is known to be whole."""
        if given is None:
            return None
        steps, batch, _ = self.x.shape
        if not given.dtype.is_integer:
            raise ModelError(f"sequence_lens: expected integers, got dtype {given.dtype}")
        given = _expect(given, given, "sequence_lens", (batch,), "for this batch")
        if given.filled_with == steps:
            return None
        return bounded(given, 0, steps, "sequence_lens")


def _expect(operand: Tensor, like: Tensor, name: str, shape: tuple[Dim, ...], because: str) -> Tensor:
    guards = operand.guards
    if operand.dtype is not like.dtype:
        raise ModelError(f"{name}: expected dtype {like.dtype} as X has, got {operand.dtype}")
    if not guards.same_shape(operand.shape, shape):
        raise ShapeError(
            f"{name}: expected shape {guards.show(shape)} {because}, got {guards.show(operand.shape)}"
        )
    return reshape(operand, shape)


def _rows(operand: Tensor, count: int) -> list[Tensor]:
    return split(unsqueeze(cast(operand, operand.dtype.computed_as), 1), count)


def _clipped(functions: list[cells.Function], clip: float | None) -> list[cells.Function]:
    """The functions, each with its argument clamped to within `clip` of zero."""
    if clip is None:
        return functions
    if not clip > 0:
        raise ModelError(f"clip: expected a positive number, got {clip}")
    return [partial(lambda f, x: f(clamp(x, -clip, clip)), function) for function in functions]
