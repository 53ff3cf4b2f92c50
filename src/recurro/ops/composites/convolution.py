"""Convolutions, plain and transposed."""

import math
from typing import Literal

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Shape, maximum
from recurro.ops import primitives as p
from recurro.ops.array import cast, flip, narrow, pad, transpose, unsqueeze
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.ops.composite import Method, composite
from recurro.ops.composites.sliding import AutoPad, Ints, Sliding, per_axis, sliding
from recurro.ops.primitives.views import replaced
from recurro.ops.scaled import BYTES, centred, scaled_conv


def per_channel(values: Tensor, x: Tensor, what: str) -> Tensor:
    """A vector with a value for each channel of `x`, in its dtype and shaped to broadcast against it."""
    guards = x.guards
    if x.rank < 2 or not guards.same_shape(values.shape, x.shape[1:2]):
        shapes = f"of shape {guards.show(x.shape)}, got shape {guards.show(values.shape)}"
        raise ShapeError(f"{what}: expected a value for each channel {shapes}")
    return reshape(cast(values, x.dtype), (x.shape[1], *[1] * (x.rank - 2)))


def correlate(
    x: Tensor,
    w: Tensor,
    auto_pad: AutoPad,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Tensor:
    """ONNX's convolution, in the dtype in which the sums are kept."""
    window = sliding(x, _taps(w, kernel_shape, group), strides, dilations, pads, auto_pad)
    window = window.over(x.shape[2:], auto_pad)
    return scaled_conv(p.Conv(window.strides, window.dilations, window.before, window.after, group), x, w)


@composite("conv", onnx="Conv", method=None)
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    y = correlate(x, w, auto_pad, dilations, group, kernel_shape, pads, strides)
    return cast(y if bias is None else y + per_channel(bias, y, "bias"), x.dtype)


@composite("convolution", method=Method("conv"))
def convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    pre_padding: Ints | None = None,
    post_padding: Ints | None = None,
    stride: Ints | None = None,
    dilation: Ints | None = None,
    groups: int = 1,
    mode: Literal["cross_correlation", "convolution"] = "cross_correlation",
) -> Tensor:
    """Of x [N, C, *space] with w [K, C / groups, *taps]. The mode "convolution" mirrors the taps."""
    if x.rank < 3 or w.rank != x.rank:
        shapes = f"{x.guards.show(x.shape)} and {x.guards.show(w.shape)}"
        raise ShapeError(f"expected x and w of one rank, at least 3, got shapes {shapes}")
    if groups < 1:
        raise ModelError(f"groups: expected at least 1, got {groups}")
    rank = x.rank - 2
    for axis in range(2, w.rank) if mode == "convolution" else ():
        w = flip(w, axis)
    return conv(
        x,
        w,
        bias,
        dilations=per_axis("dilation", dilation, rank, 1),
        group=groups,
        pads=per_axis("pre_padding", pre_padding, rank, 0) + per_axis("post_padding", post_padding, rank, 0),
        strides=per_axis("stride", stride, rank, 1),
    )


@composite("conv_transpose", onnx="ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    guards, space = x.guards, x.shape[2:]
    window = sliding(x, _taps(w, kernel_shape, group), strides, dilations, pads, auto_pad)
    if not (guards.equal(x.shape[1], w.shape[0]) and guards.equal(w.shape[0] % group, 0)):
        shapes = f"{guards.show(x.shape)} with weights of shape {guards.show(w.shape)}"
        raise ShapeError(f"cannot convolve shape {shapes} in {group} groups")
    extra = per_axis("output_padding", output_padding, len(space), 0)
    axes = zip(space, window.strides, window.spans, extra, strict=True)
    whole = [(n - 1) * by + span + more for n, by, span, more in axes]
    sizes: Shape = tuple(n - a - b for n, a, b in zip(whole, window.before, window.after, strict=True))
    if output_shape or auto_pad.startswith("SAME"):
        same = tuple(n * by for n, by in zip(space, window.strides, strict=True))
        sizes = per_axis("output_shape", output_shape, len(space), 1) if output_shape else same
        window = window.padded_by([n - size for n, size in zip(whole, sizes, strict=True)], auto_pad)
    if not all(guards.at_least(size, 1) for size in sizes):
        raise ShapeError(f"the pads leave nothing of an output of size {guards.show(whole)}")
    y = _by_phases(x, w, window, group, sizes)
    return cast(y if bias is None else y + per_channel(bias, y, "bias"), x.dtype)


def _by_phases(x: Tensor, w: Tensor, window: Sliding, groups: int, sizes: Shape) -> Tensor:
    """Output j * stride + r is the sum over q of x[j - q] * w[q * stride + r]. So each phase r is a plain
    convolution of x, and one convolution with the phases as channels gives them all."""
    strides, rank = window.strides, len(sizes)
    weights = _phase_weights(w, window, groups)
    _keep_codes(weights, w, window, groups)
    dilations = tuple(step if by == 1 else 1 for step, by in zip(window.dilations, strides, strict=True))
    before, after, starts = [], [], []
    for axis, (by, step, start, size) in enumerate(
        zip(strides, dilations, window.before, sizes, strict=True)
    ):
        reach = (weights.shape[2 + axis] - 1) * step
        before.append(maximum(reach - start // by, 0))
        after.append(maximum((start + size - 1) // by + 1 - x.shape[2 + axis], 0))
        starts.append(start - (reach - before[-1]) * by)
    y = scaled_conv(p.Conv((1,) * rank, dilations, tuple(before), tuple(after), groups), x, weights)
    batch, _, *counts = y.shape
    y = reshape(y, (batch, groups, *strides, w.shape[1], *counts))
    y = transpose(y, (0, 1, 2 + rank, *(n for axis in range(rank) for n in (3 + rank + axis, 2 + axis))))
    y = reshape(y, (batch, groups * w.shape[1], *(n * by for n, by in zip(counts, strides, strict=True))))
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        y = narrow(y, 2 + axis, start, size)
    return y


def _keep_codes(phased: Tensor, w: Tensor, window: Sliding, groups: int) -> None:
    """If `w` is bytes with a scale for each output channel, so are its `phased` weights."""
    found = w.builder.scaled.find(w)
    if found is None or not found.is_uniform([0, *range(2, w.rank)]):
        return
    if (codes := centred(found.codes, found.zero)).dtype in BYTES:
        phases, outputs = groups * math.prod(window.strides), w.shape[1]
        scales = broadcast_to(reshape(found.scale, (1, found.scale.shape[1])), (phases, outputs))
        scales = reshape(scales, (phases * outputs, *[1] * (w.rank - 1)))
        w.builder.scaled.add(phased, _phase_weights(codes, window, groups), scales, None)


def _phase_weights(w: Tensor, window: Sliding, groups: int) -> Tensor:
    """[C, M, *sizes] as [groups * phases * M, C / groups, *taps]."""
    rank, inputs, outputs = len(window.sizes), w.shape[0] // groups, w.shape[1]
    for axis, (by, step, span) in enumerate(
        zip(window.strides, window.dilations, window.spans, strict=True), 2
    ):
        if by > 1:
            spread = _padded(unsqueeze(w, axis + 1), axis + 1, step - 1)
            w = narrow(reshape(spread, replaced(w.shape, axis, w.shape[axis] * step)), axis, 0, span)
            w = _padded(w, axis, -span % by)
    taps = [n // by for n, by in zip(w.shape[2:], window.strides, strict=True)]
    w = reshape(
        w, (groups, inputs, outputs, *(n for pair in zip(taps, window.strides, strict=True) for n in pair))
    )
    w = transpose(w, (0, *range(4, 4 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)))
    for axis in range(-rank, 0):
        w = flip(w, axis)
    return reshape(w, (groups * math.prod(window.strides) * outputs, inputs, *taps))


def _padded(x: Tensor, axis: int, amount: int) -> Tensor:
    return pad(x, (0,) * x.rank, replaced((0,) * x.rank, axis, amount))


def _taps(w: Tensor, kernel_shape: Ints | None, groups: int) -> Ints:
    taps = tuple(map(w.guards.fix, w.shape[2:]))
    if kernel_shape and kernel_shape != taps:
        raise ShapeError(
            f"kernel_shape is {list(kernel_shape)}, but the weights have shape {w.guards.show(w.shape)}"
        )
    if groups < 1:
        raise ModelError(f"group: expected at least 1, got {groups}")
    return taps
