"""ONNX Runtime's causal convolutions with a state."""

from typing import Literal

from recurro.errors import ModelError, ShapeError, UnsupportedError
from recurro.ir.dims import product
from recurro.ops import array as a
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.contrib import state_window as windows
from recurro.ops.composites.network.causal import Activation, activated, convolved, reach, weighted, with_past
from recurro.ops.composites.operands import check_floats, check_shape
from recurro.ops.composites.recurrent.ragged import last_at_most, rows_between, taken


@composite("windowed_causal_conv", onnx="com.microsoft.CausalConvWithState", method=None)
def windowed_causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: Activation = "none",
    dilation: int = 1,
    ndim: Literal[1] = 1,
    channels_last: bool = False,
    state_window: int = 0,
    state_length: int = 0,
    state_channels_last: Literal[-1, 0, 1] = -1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    state_update_capacity: int = 0,
) -> list[Tensor]:
    """The causal convolution in either layout. It also gives the states after the last inputs, if they make
    a window, and the first inputs.
    """
    windows.check_slots(state_window=state_window, state_update_capacity=state_update_capacity)
    check_floats(input=x, weight=weight, bias=bias, past_state=past_state)
    is_turned = state_channels_last not in (-1, channels_last)
    if is_turned or x.rank < 3 or not channels_last:
        check_shape(
            "input", x, ("batch", "steps", "channels") if channels_last else ("batch", "channels", "steps")
        )
    if input_channel_offset or input_channels or state_update_capacity:
        if not channels_last or x.rank != 3:
            raise ModelError(
                "expected channels_last and an input of rank 3, to pick channels or capture inputs"
            )
        x = a.narrow(x, 2, input_channel_offset, input_channels or x.shape[2] - input_channel_offset)
    axis = 1 if channels_last else 2
    steps, channels = x.shape[axis], product(x.shape[2:]) if channels_last else x.shape[1]
    needed = reach(channels, weight, bias, dilation)
    if (history := state_length or needed) < needed:
        raise ModelError(f"state_length: expected at least {needed}, got {state_length}")

    def turned(state: Tensor) -> Tensor:
        return a.move_axis(state, 1, 2) if is_turned and state.rank == 3 else state

    past = windows.newest(past_state, state_window, x.rank)
    whole = with_past(x, None if past is None else turned(past), history, axis)
    seen = a.narrow(whole, axis, history - needed, needed + steps)
    seen = reshape(seen, (*seen.shape[:2], product(seen.shape[2:])))
    y = reshape(convolved(seen, axis, weight, bias, dilation, activation), x.shape)
    slots = max(windows.filled_slots(x, steps, state_window), 1) if state_window else 1
    states = [turned(a.narrow(whole, axis, steps - n, history)) for n in reversed(range(slots))]
    state = windows.in_window(a.stack(states, 0), state_window) if state_window else states[0]
    if not state_update_capacity:
        return [y, state]
    first = windows.filled_slots(x, steps, state_update_capacity)
    return [y, state, a.pad(a.narrow(x, 1, 0, first), [0] * 3, [0, state_update_capacity - first, 0])]


@composite("ragged_causal_conv", onnx="com.microsoft.VarlenCausalConvWithState", method=None)
def ragged_causal_conv(
    x: Tensor,
    weight: Tensor,
    cumulative_sequence_length: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    capture_count: Tensor | None = None,
    kernel_delta: Tensor | None = None,
    previous_mask: Tensor | None = None,
    *,
    activation: Activation = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    group_size: Literal[1] = 1,
    delta_offset: Literal[0] = 0,
) -> list[Tensor]:
    """The causal convolution of rows [N, C] that lie end to end. It also gives each row's first inputs."""
    if kernel_delta is not None or previous_mask is not None:
        raise UnsupportedError("weights that change with the token (kernel_delta) are not supported")
    if initial_state is None:
        raise ModelError("the input initial_state is missing")
    windows.check_capture(state_update_capacity, capture_count)
    check_floats(input=x, weight=weight, bias=bias, initial_state=initial_state)
    check_shape("input", x, ("tokens", "channels"))
    count, channels = x.shape
    if not x.guards.at_least(count, 1):
        raise ShapeError("input: expected at least one token")
    starts, lengths = rows_between(cumulative_sequence_length, count, "cumulative_sequence_length")
    history, rows = reach(channels, weight, bias, dilation), starts.shape[0]
    check_shape("initial_state", initial_state, (rows, channels, history))
    past = a.move_axis(initial_state, 1, 2)

    def at(row: Tensor, time: Tensor) -> Tensor:
        """The inputs of these rows at these times, which are negative in the past."""
        present = taken(x, taken(starts, row) + time)
        return a.where(
            a.unsqueeze(time, -1) < 0, taken(past, broadcast_to(row, time.shape), time + history), present
        )

    tokens = a.iota(x.builder, count)
    row = last_at_most(starts, tokens)
    time = tokens - taken(starts, row)
    sums = weighted([*(at(row, time - back) for back in range(history, 0, -dilation)), x], 1, weight)
    state = initial_state
    if history:
        last = a.unsqueeze(lengths, 1) - history + a.iota(x.builder, history)
        state = a.move_axis(at(a.unsqueeze(a.iota(x.builder, rows), 1), last), 1, 2)
    update = a.full(x.builder, (rows, 0, channels), 0, x.dtype)
    if capture_count is not None:
        places, is_kept = windows.captured(starts, lengths, capture_count, state_update_capacity)
        update = a.move_axis(a.where(a.unsqueeze(is_kept, 2), taken(x, places), 0), 0, 1)
    return [activated(sums, 1, bias, activation, x.dtype), state, update]
