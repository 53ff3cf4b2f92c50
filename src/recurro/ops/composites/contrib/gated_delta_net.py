"""ONNX Runtime's GatedDeltaNet: linear attention with its activations, on rows that may lie end to end."""

import math
from dataclasses import replace
from typing import Literal

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, Shape, product
from recurro.ir.dtype import DType
from recurro.ops import array as a
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.ops.composite import Outputs, composite
from recurro.ops.composites.activations import softplus
from recurro.ops.composites.contrib import state_window as windows
from recurro.ops.composites.elementary import equal, exp, sigmoid, sqrt
from recurro.ops.composites.elementwise.arithmetic import clamp
from recurro.ops.composites.operands import check_floats, check_shape
from recurro.ops.composites.precision import widen
from recurro.ops.composites.recurrent.linear_attention import Tokens, UpdateRule, attend, check_gates
from recurro.ops.composites.recurrent.ragged import rows_between, taken
from recurro.ops.control import branch, scan
from recurro.ops.measuring import measure


@composite("gated_delta_net", onnx="com.microsoft.GatedDeltaNet", method=None)
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    capture_count: Tensor | None = None,
    state_update_active: Tensor | None = None,
    *,
    outputs: Outputs,
    update_rule: UpdateRule = "gated_delta",
    scale: float = 0.0,
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: Literal["none", "sigmoid"] = "none",
    qk_l2_norm: bool = False,
    chunk_size: int = 64,
    state_update_capacity: int = 0,
) -> list[Tensor]:
    """Linear attention on [N, heads, size] or [B, T, heads, size], with a state [B, heads, value, key].

    It also gives the decays, keys and written values of each row's first tokens. `chunk_size` changes no
    result.
    """
    check_gates(update_rule, decay, beta)
    windows.check_capture(state_update_capacity, capture_count)
    if not -math.inf < gate_lower_bound < 0:
        raise ModelError(f"gate_lower_bound: expected a negative number, got {gate_lower_bound}")
    if chunk_size < 1:
        raise ModelError(f"chunk_size: expected at least 1, got {chunk_size}")
    if not (a_log is None) == (dt_bias is None) == (gate_activation == "none"):
        raise ModelError("expected the inputs a_log and dt_bias exactly if there is a gate_activation")
    tokens, leading = _tokens(query, key, value, decay, beta, initial_state)
    is_bounded = gate_activation in ("sigmoid", "kda")
    if qk_l2_norm:
        epsilon = 1e-6 if is_bounded else 1e-12  # Those of ONNX Runtime's kernel.
        tokens = replace(tokens, query=_unit(tokens.query, epsilon), key=_unit(tokens.key, epsilon))
    if tokens.decay is not None and a_log is not None and dt_bias is not None:
        bound = gate_lower_bound if is_bounded else None
        tokens = replace(tokens, decay=_log_gate(tokens.decay, a_log, dt_bias, bound))
    if tokens.beta is not None and beta_activation == "sigmoid":
        tokens = replace(tokens, beta=sigmoid(widen(tokens.beta)))

    (count, _, heads, width), depth = tokens.value.shape, tokens.key.shape[3]
    starts, lengths, steps = _rows(query, leading, cu_seqlens, initial_state)
    rows = starts.shape[0]
    state = a.full(query.builder, (rows, heads, depth, width), 0, DType.F32)
    if initial_state is not None:
        check_shape("initial_state", initial_state, (rows, heads, width, depth))
        state = a.move_axis(initial_state, 2, 3)
    if steps is None:
        last, y = _attend_in_turn(tokens, state, scale, starts, lengths)
    else:
        by_row = tokens.changed(lambda x: a.move_axis(reshape(x, (rows, steps, *x.shape[2:])), 0, 1))
        last, y = attend(by_row, state, scale)
        y = a.move_axis(y, 0, 1)
    results = [reshape(y, (*leading, heads, width)), a.move_axis(last, 2, 3)]
    if capture_count is None or outputs < 3 or query.guards.equal(count, 0):
        size = state_update_capacity * sum(product(x.shape[2:]) for x in _factors(tokens, tokens.value))
        return [*results, a.full(query.builder, (rows, size), 0, DType.F32)]
    if state_update_active is not None:
        check_shape("state_update_active", state_update_active, (1,))
        capture_count = a.where(equal(state_update_active, 0), 0, capture_count)
    places, is_kept = windows.captured(starts, lengths, capture_count, state_update_capacity)
    first = tokens.changed(lambda x: taken(a.squeeze(x, 1), places))
    factors = _factors(first, attend(first, state, scale, "writes")[2])
    kept = (a.move_axis(a.where(reshape(is_kept, (*is_kept.shape, 1, 1)), x, 0), 0, 1) for x in factors)
    return [*results, a.concat([reshape(x, (rows, product(x.shape[1:]))) for x in kept], 1)]


def _tokens(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    state: Tensor | None,
) -> tuple[Tokens, Shape]:
    """Checks the operands, and gives them as one row of all the tokens, with the shape that those had."""
    check_floats(query=query, key=key, value=value)
    check_floats(decay=decay, beta=beta)
    check_floats(initial_state=state)
    if key is None and value is None:
        query, key, value = _unpacked(query, state)
    if key is None or value is None:
        raise ModelError("expected both or neither of the inputs key and value")
    check_shape("query", query, ("tokens", "heads", "size"), ("batch", "steps", "heads", "size"))
    guards, leading = query.guards, query.shape[:-2]
    check_shape("key", key, query.shape)
    check_shape("value", value, (*leading, "heads", "size"))
    keys, depth, heads, width = map(guards.fix, (*query.shape[-2:], *value.shape[-2:]))
    if 0 in (keys, depth, heads, width) or heads % keys:
        shapes = f"{guards.show(query.shape)} and {guards.show(value.shape)}"
        raise ShapeError(
            f"expected a positive multiple of the queries' heads in the values, got shapes {shapes}"
        )
    if decay is not None:
        check_shape("decay", decay, (*leading, heads), (*leading, heads, depth))
    if beta is not None:
        check_shape("beta", beta, (*leading, heads))

    def in_one_row(x: Tensor) -> Tensor:
        return reshape(x, (product(leading), 1, *map(guards.fix, (*x.shape[len(leading) :], 1)[:2])))

    return Tokens(query, key, value, decay, beta).changed(in_one_row), leading


def _unpacked(qkv: Tensor, state: Tensor | None) -> list[Tensor]:
    """Splits the queries, keys and values that lie side by side, by the sizes of the state."""
    if state is None:
        raise ModelError("without key and value, expected the input initial_state, which tells their sizes")
    check_shape("query", qkv, ("tokens", "qkv"), ("batch", "steps", "qkv"))
    check_shape("initial_state", state, ("batch", "heads", "value size", "key size"))
    packed, heads, width, depth = map(qkv.guards.fix, (qkv.shape[-1], *state.shape[1:]))
    keys, rest = divmod(packed - heads * width, max(2 * depth, 1))
    if rest or keys < 1 or not depth:
        expected = f"a multiple of 2 * {depth} for the queries and keys, and {heads * width} for the values"
        raise ShapeError(f"query: expected a last axis of {expected}, got {packed}")
    shapes = [(keys, depth), (keys, depth), (heads, width)]
    parts = a.split(qkv, list(map(math.prod, shapes)))
    return [reshape(x, (*x.shape[:-1], *shape)) for x, shape in zip(parts, shapes, strict=True)]


def _unit(x: Tensor, epsilon: float) -> Tensor:
    x = widen(x)
    return x * (1 / sqrt(a.reduce("add", x * x, [-1]) + epsilon))


def _log_gate(x: Tensor, a_log: Tensor, dt_bias: Tensor, bound: float | None) -> Tensor:
    heads, size = x.shape[2:]
    check_shape("a_log", a_log, (heads,))
    check_shape("dt_bias", dt_bias, (heads,), (heads, size), (heads * size,))
    x, rate = widen(x) + reshape(dt_bias, (heads, dt_bias.type.size // heads)), a.unsqueeze(exp(a_log), 1)
    return -rate * softplus(x) if bound is None else bound * sigmoid(rate * x)


def _rows(
    query: Tensor, leading: Shape, offsets: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor, Dim | None]:
    """The start and the length of each row, and the length that they all have unless the data tells."""
    guards, count = query.guards, product(leading)
    if offsets is not None:
        if len(leading) != 1:
            raise ShapeError(
                f"with cu_seqlens, expected one axis of tokens, got shape {guards.show(query.shape)}"
            )
        return *rows_between(offsets, count, "cu_seqlens"), 0 if guards.equal(count, 0) else None
    if len(leading) == 1:
        if state is None:
            raise ModelError("without cu_seqlens, expected the input initial_state, which tells the batch")
        check_shape("initial_state", state, ("batch", "heads", "value size", "key size"))
        rows = guards.fix(state.shape[0])
        if not (rows and guards.equal(count % rows, 0)):
            raise ShapeError(f"the tokens of shape {guards.show(query.shape)} do not make {rows} equal rows")
        leading = (rows, count // rows)
    steps = query.builder.constant(leading[1], DType.I64)
    starts = a.iota(query.builder, leading[0]) * steps
    return starts, broadcast_to(steps, starts.shape), leading[1]


def _attend_in_turn(
    tokens: Tokens, state: Tensor, scale: float, starts: Tensor, lengths: Tensor
) -> list[Tensor]:
    """Attends to one row after another. Padding would be dear where a prompt lies among single tokens."""
    builder, (count, *each) = state.builder, tokens.value.shape

    def one_row(carries: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        first, start, length = row

        def attended() -> list[Tensor]:
            places = start + a.iota(builder, measure(clamp(length, 1, count), 1, count))
            last, y = attend(
                tokens.changed(lambda x: taken(x, places)), a.unsqueeze(a.move_axis(first, 1, 2), 0), scale
            )
            return [
                a.scatter(carries[0], y, [places], 0, "cu_seqlens"),
                a.move_axis(a.squeeze(last, 0), 1, 2),
            ]

        y, last = branch(length > 0, attended, lambda: [*carries, first])
        return [y], [last]

    # The states go through the loop as they lie in memory, values first.
    zeros = a.full(builder, (count, *each), 0, tokens.value.dtype)
    (y,), (last,) = scan(
        builder, one_row, [zeros], [a.move_axis(state, 2, 3), starts, lengths], state.shape[0]
    )
    return [a.move_axis(last, 2, 3), y]


def _factors(tokens: Tokens, writes: Tensor) -> list[Tensor]:
    """The gates, keys and written values, from which each token's change of the state can be replayed."""
    ones = a.full(writes.builder, (*writes.shape[:3], 1), 1, DType.F32)
    return [ones if tokens.decay is None else exp(widen(tokens.decay)), widen(tokens.key), widen(writes)]
