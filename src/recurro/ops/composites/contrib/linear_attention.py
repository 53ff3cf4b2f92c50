"""ONNX Runtime's LinearAttention, and the gates that its exporters put before and after it."""

from typing import Literal

from recurro.errors import ModelError, ShapeError, UnsupportedError
from recurro.ops import array as a
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.activations import softplus, swish
from recurro.ops.composites.contrib import state_window as windows
from recurro.ops.composites.elementary import sigmoid
from recurro.ops.composites.network.normalization import rms_norm
from recurro.ops.composites.operands import check_floats, check_shape
from recurro.ops.composites.precision import rounded_once, widen
from recurro.ops.composites.recurrent.linear_attention import (
    UpdateRule,
    attend,
    check_gates,
    first_state,
    join_heads,
    split_heads,
)


@composite("windowed_linear_attention", onnx="com.microsoft.LinearAttention", method=None)
def windowed_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: UpdateRule = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Tensor]:
    """Linear attention whose queries and keys may each have fewer heads than its values.

    As in ONNX Runtime, a gate that the rule has no use for is ignored. `chunk_size` changes no result.
    """
    fewer, more = sorted((q_num_heads, kv_num_heads))
    if fewer < 1 or more % fewer:
        raise ModelError(
            f"expected positive q_num_heads and kv_num_heads of which one divides the other, got "
            f"{q_num_heads} and {kv_num_heads}"
        )
    windows.check_slots(state_window=state_window)
    decay, beta = decay if "gated" in update_rule else None, beta if "delta" in update_rule else None
    check_gates(update_rule, decay, beta)
    tokens = split_heads(query, key, value, decay, beta, q_num_heads, kv_num_heads)
    state = first_state(tokens, windows.newest(past_state, state_window, 4))
    dtype, steps = (query if past_state is None else past_state).dtype, query.shape[1]
    # Only the last tokens go through a scan that keeps every state.
    late = max(windows.filled_slots(query, steps, state_window) - 1, 0) if state_window else 0
    state, y = attend(tokens.changed(lambda x: a.narrow(x, 0, 0, steps - late)), state, scale)
    states = a.unsqueeze(state, 0)
    if late:
        _, last, later = attend(
            tokens.changed(lambda x: a.narrow(x, 0, steps - late, late)), state, scale, "states"
        )
        y, states = a.concat([y, last], 0), a.concat([states, later], 0)
    return [join_heads(y), a.cast(windows.in_window(states, state_window) if state_window else state, dtype)]


@composite("linear_attention_gate", onnx="com.microsoft.LinearAttentionGate", method=None)
def linear_attention_gate(
    x: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> list[Tensor]:
    """Gives the decay `decay_scale * softplus(x + dt_bias)`, and beta as `sigmoid(b)`."""
    check_floats(a=x, b=b)
    check_shape("a", x, ("batch", "steps", "heads"))
    check_shape("dt_bias", dt_bias, x.shape[2:])
    check_shape("decay_scale", decay_scale, x.shape[2:])
    decay = a.cast(decay_scale * softplus(widen(x) + dt_bias), x.dtype)
    if b is None:
        return [decay]
    check_shape("b", b, x.shape)
    return [decay, a.cast(sigmoid(widen(b)), x.dtype)]


@composite("gated_rms_norm", onnx="com.microsoft.GatedRMSNorm", method=None)
@rounded_once
def gated_rms_norm(
    x: Tensor,
    scale: Tensor,
    gate: Tensor,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Tensor:
    """Normalises each head of the last axis, which is as long as `scale`, and gates the result."""
    check_shape("scale", scale, ("size",))
    check_shape("gate", gate, x.shape)
    size = x.guards.fix(scale.shape[0])
    if not (x.rank and size and x.guards.equal(x.shape[-1] % size, 0)):
        raise ShapeError(
            f"the last axis of shape {x.guards.show(x.shape)} does not make heads of size {size}"
        )
    y = rms_norm(reshape(x, (*x.shape[:-1], x.shape[-1] // size, size)), scale, epsilon=epsilon)
    return reshape(y, x.shape) * (sigmoid(gate) if activation == "sigmoid" else swish(gate))


@composite("gated_add", onnx="com.microsoft.GatedAdd", method=None)
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    """x + y * gate, with one gate for each row."""
    if gate_weight is not None:
        raise UnsupportedError("the input gate_weight is not supported")
    check_shape("Y", y, x.shape)
    check_shape("gate", gate, (*x.shape[:-1], 1))
    return x + y * gate
