"""The states with which ONNX Runtime's ops serve speculative decoding, so that tokens can be taken back."""

from recurro.errors import ModelError
from recurro.ir.dims import Dim
from recurro.ops import array as a
from recurro.ops.builder import Tensor
from recurro.ops.composites.operands import check_shape

_MOST = 8


def check_slots(**counts: int) -> None:
    for name, count in counts.items():
        if not 0 <= count <= _MOST:
            raise ModelError(f"{name}: expected 0 to {_MOST}, got {count}")


def newest(past_state: Tensor | None, window: int, rank: int) -> Tensor | None:
    """The state of that `rank` in the last slot of a window, if there is a window."""
    if past_state is None or not window:
        return past_state
    check_shape("past_state", past_state, (window, *["any"] * rank))
    return a.squeeze(a.narrow(past_state, 0, window - 1, 1), 0)


def filled_slots(x: Tensor, steps: Dim, window: int) -> int:
    """How many of a window's slots get the state after one of `steps` tokens of `x`."""
    return window if x.guards.at_least(steps, window) else x.guards.fix(steps)


def in_window(states: Tensor, window: int) -> Tensor:
    """Puts zeros before the `states` until they fill the window."""
    return a.pad(states, [window - states.shape[0], *[0] * (states.rank - 1)], [0] * states.rank)


def captured(starts: Tensor, lengths: Tensor, capture_count: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """The places [capacity, B] of each row's first tokens, and whether each is to be captured."""
    check_shape("capture_count", capture_count, starts.shape)
    time = a.unsqueeze(a.iota(starts.builder, capacity), 1)
    is_real = time < lengths
    return a.where(is_real, starts + time, 0), a.where(
        is_real, time < a.cast(capture_count, time.dtype), is_real
    )


def check_capture(capacity: int, capture_count: Tensor | None) -> None:
    check_slots(state_update_capacity=capacity)
    if (capture_count is None) == bool(capacity):
        raise ModelError("expected the input capture_count exactly if state_update_capacity is positive")
