"""The causal convolution of each channel along time, whose state is the end of its input."""

from typing import Literal, TypeAlias

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.ops import array as a
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import Method, composite
from recurro.ops.composites.activations import swish
from recurro.ops.composites.network.convolution import correlate
from recurro.ops.composites.operands import check_floats, check_shape
from recurro.ops.composites.precision import widen

Activation: TypeAlias = Literal["none", "silu", "swish"]

#: Up to this many taps are summed in one pointwise kernel.
_FEW_TAPS = 8


@composite("causal_conv", onnx="CausalConvWithState", method=Method(results=("output", "present_state")))
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: Activation = "none",
    dilation: int = 1,
) -> list[Tensor]:
    """Convolves each channel of x [B, C, T] with its own taps [C, 1, K], over the present and the past.

    The state [B, C, (K - 1) * dilation] holds the inputs that came before, and is zeros by default.
    """
    check_shape("input", x, ("batch", "channels", "steps"))
    check_floats(input=x, weight=weight, bias=bias, past_state=past_state)
    history = reach(x.shape[1], weight, bias, dilation)
    whole = with_past(x, past_state, history, 2)
    y = convolved(whole, 2, weight, bias, dilation, activation)
    return [y, a.narrow(whole, 2, x.shape[2], history)]


def reach(channels: Dim, weight: Tensor, bias: Tensor | None, dilation: int) -> int:
    """Checks the weights, and gives the number of earlier steps that an output looks back on."""
    check_shape("weight", weight, (channels, 1, "taps"))
    if bias is not None:
        check_shape("bias", bias, (channels,))
    if dilation < 1:
        raise ModelError(f"dilation: expected at least 1, got {dilation}")
    if (taps := weight.guards.fix(weight.shape[2])) < 1:
        raise ShapeError("weight: expected at least one tap")
    return (taps - 1) * dilation


def with_past(x: Tensor, past: Tensor | None, history: int, axis: int) -> Tensor:
    """Puts the `history` steps of the `past`, or zeros, before those of `x` along `axis`."""
    if past is None:
        return a.pad(x, [history * (n == axis) for n in range(x.rank)], [0] * x.rank)
    check_shape("past_state", past, (*x.shape[:axis], history, *x.shape[axis + 1 :]))
    return a.concat([past, x], axis)


def convolved(
    whole: Tensor, axis: int, weight: Tensor, bias: Tensor | None, dilation: int, activation: Activation
) -> Tensor:
    """Convolves [B, C, T] or [B, T, C], whose time is `axis`, at each step that all the taps find."""
    guards = whole.guards
    taps = guards.fix(weight.shape[2])
    steps = whole.shape[axis] - (taps - 1) * dilation
    if taps <= _FEW_TAPS or guards.equal(steps * weight.shape[0], 0):
        shifted = [a.narrow(whole, axis, n * dilation, steps) for n in range(min(taps, _FEW_TAPS))]
        sums = weighted(shifted, 3 - axis, weight)
    else:
        x, channels = a.move_axis(whole, axis, 2), guards.fix(weight.shape[0])
        sums = a.move_axis(correlate(x, weight, "NOTSET", (dilation,), channels, None, None, None), 2, axis)
    return activated(sums, 3 - axis, bias, activation, whole.dtype)


def weighted(shifted: list[Tensor], axis: int, weight: Tensor) -> Tensor:
    """Sums what each tap sees, times its weights. The channels lie along `axis`."""
    terms = [widen(x) * _along(a.narrow(weight, 2, n, 1), x, axis) for n, x in enumerate(shifted)]
    return sum(terms[1:], terms[0])


def activated(sums: Tensor, axis: int, bias: Tensor | None, activation: Activation, dtype: DType) -> Tensor:
    """Adds the bias of the channels, which lie along `axis`, applies the activation, and rounds."""
    sums = sums if bias is None else sums + _along(bias, sums, axis)
    return a.cast(sums if activation == "none" else swish(sums), dtype)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return reshape(widen(values), (values.shape[0], *[1] * (x.rank - 1 - axis)))
