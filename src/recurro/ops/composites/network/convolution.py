"""The convolution ops, plain and transposed."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, Shape, maximum
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import cast, concat, flip, full, narrow, transpose
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.ops.composite import Method, composite
from recurro.ops.composites.network.sliding import AutoPad, Ints, Sliding, per_axis, sliding
from recurro.ops.scaled import BYTES, centred, find_scaled, mark_scaled, scaled_conv


def per_channel(values: Tensor, x: Tensor, what: str) -> Tensor:
    """Checks that `values` has one for each channel of `x`, and gives it x's dtype and a shape that
    broadcasts.
    """
    guards = x.guards
    if x.rank < 2 or not guards.same_shape(values.shape, x.shape[1:2]):
        shapes = f"of shape {guards.show(x.shape)}, got shape {guards.show(values.shape)}"
        raise ShapeError(f"{what}: expected a value for each channel {shapes}")
    return reshape(cast(values, x.dtype), (x.shape[1], *[1] * (x.rank - 2)))


def with_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Adds a bias for each channel, if there is one, to a convolution's sums, and rounds them to `dtype`."""
    return cast(sums if bias is None else sums + per_channel(bias, sums, "bias"), dtype)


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
    return with_bias(y, bias, x.dtype)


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
    """Convolves x [N, C, *space] with w [K, C / groups, *taps]. The mode "convolution" mirrors the taps."""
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
    y = by_phases(x, w, window, group, sizes)
    return with_bias(y, bias, x.dtype)


class _Phases(NamedTuple):
    """A run of neighbouring phases of one axis of a transposed convolution that meet the same elements of x.

    The first of the `phases` has the taps `first`, `first + apart` and so on, and each next phase the taps
    after those. Its output j meets x[j - offset] at the first tap, and `dilation` less at each next one.
    """

    phases: int
    taps: int
    first: int = 0
    apart: int = 1
    offset: int = 0
    dilation: int = 1


def _phases(taps: int, stride: int, dilation: int) -> list[_Phases]:
    """Groups the phases of one axis into runs.

    Tap k adds x[i] * w[k] to output i * stride + k * dilation, whose phase is that modulo the stride.
    """
    common = math.gcd(stride, dilation)
    apart = stride // common
    runs: list[_Phases] = []
    covered = 0
    for phase, first in sorted((k * dilation % stride, k) for k in range(min(taps, apart))):
        run = _Phases(
            1, -(-(taps - first) // apart), first, apart, first * dilation // stride, dilation // common
        )
        if phase > covered:
            runs.append(_Phases(phase - covered, 0))
        if runs and runs[-1] == run._replace(phases=runs[-1].phases, first=first - runs[-1].phases):
            earlier = runs.pop()
            run = earlier._replace(phases=earlier.phases + 1)
        runs.append(run)
        covered = phase + 1
    return runs + [_Phases(stride - covered, 0)] * (covered < stride)


def by_phases(x: Tensor, w: Tensor, window: Sliding, groups: int, sizes: Shape) -> Tensor:
    """Builds a transposed convolution from plain ones.

    Each phase of the output is a plain convolution of x, and phases that meet the same elements are the
    channels of one. No taps of zero are added to make all alike, since a product with zero spreads NaN.
    """
    strides, rank = window.strides, len(sizes)
    axes = list(map(_phases, window.sizes, strides, window.dilations))
    skipped = [start // by for start, by in zip(window.before, strides, strict=True)]
    ends = zip(window.before, sizes, strides, skipped, strict=True)
    counts = [(start + size - 1) // by + 1 - first for start, size, by, first in ends]

    def part(chosen: Sequence[_Phases]) -> Tensor:
        """As [N, groups, *phases, M, *counts]."""
        shape = (x.shape[0], groups, *(run.phases for run in chosen), w.shape[1], *counts)
        if not all(run.taps for run in chosen):
            return full(x.builder, shape, 0, x.dtype.accumulated_as)
        return reshape(_convolved(x, w, chosen, groups, skipped, counts), shape)

    order = (0, 1, 2 + rank, *(n for axis in range(rank) for n in (3 + rank + axis, 2 + axis)))
    whole = (n * by for n, by in zip(counts, strides, strict=True))
    y = reshape(transpose(_joined(axes, part, []), order), (x.shape[0], groups * w.shape[1], *whole))
    for axis, (start, first, by, size) in enumerate(zip(window.before, skipped, strides, sizes, strict=True)):
        y = narrow(y, 2 + axis, start - first * by, size)
    return y


def _joined(
    axes: Sequence[Sequence[_Phases]], part: Callable[[list[_Phases]], Tensor], chosen: list[_Phases]
) -> Tensor:
    """The parts for every choice of phases along the axes after those `chosen`, side by side."""
    if len(chosen) == len(axes):
        return part(chosen)
    return concat([_joined(axes, part, [*chosen, run]) for run in axes[len(chosen)]], 2 + len(chosen))


def _convolved(
    x: Tensor, w: Tensor, runs: Sequence[_Phases], groups: int, skipped: Sequence[Dim], counts: Sequence[Dim]
) -> Tensor:
    """Computes one run of phases for each axis: `counts` outputs of each phase, from number `skipped` on."""
    weights = _phase_weights(w, runs, groups)
    _keep_codes(weights, w, runs, groups)
    before, after, starts = [], [], []
    for run, first, count, size in zip(runs, skipped, counts, x.shape[2:], strict=True):
        lead = run.offset + (run.taps - 1) * run.dilation - first
        before.append(maximum(lead, 0))
        after.append(maximum(first + count - run.offset - size, 0))
        starts.append(before[-1] - lead)
    dilations = tuple(run.dilation for run in runs)
    y = scaled_conv(p.Conv((1,) * len(runs), dilations, tuple(before), tuple(after), groups), x, weights)
    for axis, (start, count) in enumerate(zip(starts, counts, strict=True), 2):
        y = narrow(y, axis, start, count)
    return y


def _keep_codes(phased: Tensor, w: Tensor, runs: Sequence[_Phases], groups: int) -> None:
    """Marks the `phased` weights as scaled bytes, if `w` is bytes with a scale for each output channel."""
    found = find_scaled(w)
    if found is None or not found.is_uniform([0, *range(2, w.rank)]):
        return
    if (codes := centred(found.codes, found.zero)).dtype in BYTES:
        phases, outputs = groups * math.prod(run.phases for run in runs), w.shape[1]
        scales = broadcast_to(reshape(found.scale, (1, found.scale.shape[1])), (phases, outputs))
        scales = reshape(scales, (phases * outputs, *[1] * (w.rank - 1)))
        mark_scaled(phased, _phase_weights(codes, runs, groups), scales, None)


def _phase_weights(w: Tensor, runs: Sequence[_Phases], groups: int) -> Tensor:
    """Rearranges weights [C, M, *sizes] as [groups * phases * M, C / groups, *taps]."""
    rank, inputs, outputs = len(runs), w.shape[0] // groups, w.shape[1]
    for axis, run in enumerate(runs, 2):
        w = narrow(w, axis, run.first, (run.taps - 1) * run.apart + run.phases)
    phases, apart = (tuple(run.phases for run in runs), tuple(run.apart for run in runs))
    w = w.builder.emit(p.Window(phases, apart, (1,) * rank), w)
    w = reshape(w, (groups, inputs, *w.shape[1:]))
    w = transpose(w, (0, *range(3 + rank, 3 + 2 * rank), 2, 1, *range(3, 3 + rank)))
    for axis in range(-rank, 0):
        w = flip(w, axis)
    return reshape(w, (groups * math.prod(phases) * outputs, inputs, *w.shape[-rank:]))


def _taps(w: Tensor, kernel_shape: Ints | None, groups: int) -> Ints:
    taps = tuple(map(w.guards.fix, w.shape[2:]))
    if kernel_shape and kernel_shape != taps:
        raise ShapeError(
            f"kernel_shape is {list(kernel_shape)}, but the weights have shape {w.guards.show(w.shape)}"
        )
    if groups < 1:
        raise ModelError(f"group: expected at least 1, got {groups}")
    return taps
