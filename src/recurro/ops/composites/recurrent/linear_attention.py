"""Linear attention: a matrix state for each head, written as a scan of the equations of one token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, Shape
from recurro.ir.dtype import DType
from recurro.ops import array as a
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.ops.composite import Method, Outputs, composite
from recurro.ops.composites.elementary import exp
from recurro.ops.composites.operands import check_floats, check_shape
from recurro.ops.control import scan

UpdateRule: TypeAlias = Literal["linear", "gated", "delta", "gated_delta"]


@composite("linear_attention", onnx="LinearAttention", method=Method(results=("output", "present_state")))
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    outputs: Outputs,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: UpdateRule = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
) -> list[Tensor]:
    """Linear attention on [B, T, heads * size], with a state [B, heads, key size, value size].

    `chunk_size` is a hint that changes no result, and the engine chooses its own.
    """
    if min(q_num_heads, kv_num_heads) < 1 or q_num_heads % kv_num_heads:
        raise ModelError(
            f"q_num_heads: expected a positive multiple of kv_num_heads, got {q_num_heads} and {kv_num_heads}"
        )
    if v_num_heads and (v_num_heads < 0 or v_num_heads % kv_num_heads or q_num_heads != kv_num_heads):
        raise ModelError(
            "v_num_heads: expected 0, or a multiple of kv_num_heads with as many query heads as key heads, "
            f"got {v_num_heads}"
        )
    check_gates(update_rule, decay, beta)
    tokens = split_heads(query, key, value, decay, beta, q_num_heads, v_num_heads or kv_num_heads)
    check_shape("key", key, (*query.shape[:2], kv_num_heads * tokens.key.shape[-1]))
    dtype = (query if past_state is None else past_state).dtype
    state, y, *states = attend(
        tokens, first_state(tokens, past_state), scale, "states" if outputs > 2 else None
    )
    return [join_heads(y), a.cast(state, dtype), *(a.cast(a.move_axis(s, 0, 1), dtype) for s in states)]


@dataclass(frozen=True)
class Tokens:
    """The operands of linear attention, each as [T, B, heads, size].

    The values have a head for each state. The keys may have fewer, and the queries fewer or more: neighbours
    then share one. `decay` is a logarithm, of size 1 or that of a key. `beta` has size 1.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor | None
    beta: Tensor | None

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        decay, beta = (None if x is None else change(x) for x in (self.decay, self.beta))
        return Tokens(change(self.query), change(self.key), change(self.value), decay, beta)

    @property
    def state_shape(self) -> Shape:
        return (*self.value.shape[1:3], self.key.shape[3], self.value.shape[3])


def attend(
    tokens: Tokens,
    state: Tensor,
    scale: float,
    also: Literal["states", "writes"] | None = None,
) -> list[Tensor]:
    """Gives the last state, the outputs [T, B, heads, size], and `also` each state or written value."""
    guards, dtype, wide = state.guards, tokens.value.dtype, tokens.value.dtype.computed_as
    (steps, batch, heads, width), depth = tokens.value.shape, tokens.key.shape[3]
    heads, queries, keys = (guards.fix(x.shape[2]) for x in (tokens.value, tokens.query, tokens.key))
    # States that share a query and a key lie along an axis of their own, over which those two are broadcast.
    groups, reads = math.lcm(min(queries, heads), keys), max(queries // heads, 1)
    own = (groups, heads // groups)[: 1 + (groups < heads)]
    shared = (groups, 1)[: len(own)]

    def matrices(x: Tensor, leading: Sequence[int], rows: Dim, columns: Dim) -> Tensor:
        return reshape(x, (steps, batch, *leading, rows, columns))

    sequences = {
        "q": matrices(a.repeat_each(tokens.query, 2, max(groups // queries, 1)), shared, reads, depth),
        "k": matrices(a.repeat_each(tokens.key, 2, groups // keys), shared, 1, depth),
        "v": matrices(tokens.value, own, 1, width),
    }
    for name, x in (("decay", tokens.decay), ("beta", tokens.beta)):
        if x is not None:
            sequences[name] = matrices(x, own, x.shape[3], 1)
    scale = scale or guards.fix(depth) ** -0.5

    def step(carries: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (s,), now = carries, {name: a.cast(x, wide) for name, x in zip(sequences, current, strict=True)}
        q, k, v = now["q"], now["k"], now["v"]
        if "decay" in now:
            s = exp(now["decay"]) * s
        if "beta" in now:
            v = now["beta"] * (v - k @ s)
        s = s + a.move_axis(k, -1, -2) * v
        return [s], [a.cast((q @ s) * scale, dtype), *({"states": [s], "writes": [v], None: []}[also])]

    first = reshape(a.cast(state, wide), (batch, *own, depth, width))
    (last,), (y, *others) = scan(state.builder, step, [first], list(sequences.values()), steps)
    each = (depth, width) if also == "states" else (width,)
    return [
        reshape(last, state.shape),
        reshape(y, (steps, batch, heads * reads, width)),
        *(reshape(x, (steps, batch, heads, *each)) for x in others),
    ]


def check_gates(rule: UpdateRule, decay: Tensor | None, beta: Tensor | None) -> None:
    """Refuses a gate that the rule needs and lacks, or is given and has no use for."""
    for name, x, is_needed in (("decay", decay, "gated" in rule), ("beta", beta, "delta" in rule)):
        if is_needed == (x is None):
            raise ModelError(
                f"the update_rule {rule!r} {'needs the' if is_needed else 'takes no'} input {name}"
            )


def split_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor | None,
    beta: Tensor | None,
    queries: int,
    heads: int,
) -> Tokens:
    """Checks operands [B, T, heads * size], of which the values have `heads` heads, and takes those apart."""
    check_floats(query=query, key=key, value=value)
    check_shape("query", query, ("batch", "steps", "heads * size"))
    guards, leading = query.guards, query.shape[:2]

    def in_heads(name: str, x: Tensor, count: int) -> Tensor:
        check_shape(name, x, (*leading, "heads * size"))
        if (width := guards.fix(x.shape[2])) == 0 or width % count:
            raise ShapeError(
                f"{name}: the last axis of shape {guards.show(x.shape)} does not make {count} heads"
            )
        return a.move_axis(reshape(x, (*leading, count, width // count)), 1, 0)

    q = in_heads("query", query, queries)
    depth = guards.fix(q.shape[3])
    check_shape("key", key, (*leading, "heads * size"))
    keys, rest = divmod(guards.fix(key.shape[2]), depth)
    if rest or not keys or heads % keys:
        expected = f"heads of size {depth}, as the queries have, whose number divides {heads}"
        raise ShapeError(f"key: expected {expected}, got shape {guards.show(key.shape)}")
    tokens = Tokens(q, in_heads("key", key, keys), in_heads("value", value, heads), None, None)
    if decay is not None:
        check_floats(decay=decay)
        check_shape("decay", decay, (*leading, heads), (*leading, heads * depth))
        tokens = replace(tokens, decay=in_heads("decay", decay, heads))
    if beta is not None:
        check_floats(beta=beta)
        check_shape("beta", beta, (*leading, heads), (*leading, 1))
        tokens = replace(tokens, beta=in_heads("beta", broadcast_to(beta, (*leading, heads)), heads))
    return tokens


def join_heads(y: Tensor) -> Tensor:
    """Turns [T, B, heads, size] into [B, T, heads * size]."""
    steps, batch, heads, size = y.shape
    return reshape(a.move_axis(y, 0, 1), (batch, steps, heads * size))


def first_state(tokens: Tokens, past_state: Tensor | None) -> Tensor:
    """The given state once it is checked, or zeros."""
    if past_state is None:
        return a.full(tokens.value.builder, tokens.state_shape, 0, DType.F32)
    check_floats(past_state=past_state)
    check_shape("past_state", past_state, tokens.state_shape)
    return reshape(past_state, tokens.state_shape)
