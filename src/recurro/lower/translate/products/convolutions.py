"""Translates convolutions, and the gradients of their weights, into sums over index maps."""

import math
from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import (
    Dim,
    Shape,
    product,
    provably_nonnegative,
    total,
)
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.lower.kernels import Store
from recurro.lower.offsets import Index, nominal, ravel
from recurro.lower.scalar import (
    Fold,
    Scalar,
    choose,
)
from recurro.lower.translate.block import Block, axes_of, bound_index
from recurro.lower.translate.products.integers import as_bytes, is_exact_in_halves
from recurro.lower.translate.products.matmul import (
    NARROW,
    converted_view,
    is_deep,
    prepared_weights,
    sum_of_products,
    widened_operand,
)
from recurro.lower.translate.products.pixels import as_image
from recurro.lower.views import (
    Region,
    View,
    derived,
    filled,
    number,
    reshaped,
    sliced,
    transposed,
    within,
)
from recurro.ops import primitives as p
from recurro.ops.images import channels_last
from recurro.ops.primitives.views import replaced

#: With fewer channels, testing a tap against the border costs more than its products, so padding is stored.
_CHANNELS_PER_TEST = 8
#: On a GPU, a group with fewer weights than this for each tap is not worth a tile, and the gradient of its
#: weights takes tiles of at least this many channels.
_SMALL_GROUP, _MERGED_CHANNELS = 32, 16


def conv(block: Block, op: p.Conv, x: View, w: View, result: TensorType) -> View:
    """Translates a convolution. Its result lies channels-last, so vectors run along the output channels
    whatever the width.
    """
    if x.size == 0 or w.size == 0:
        return filled(result.shape, 0, result.dtype)
    batch, outputs, *space = result.shape
    channels, per_group, rank = w.shape[1], outputs // op.groups, len(space)
    order = channels_last(rank + 2)
    if block.options.gathers and _has_few_outputs(op, w):
        return _by_taps(block, op, x, w, result)
    depthwise = channels == 1 and op.groups > 1
    is_scattered = block.options.gathers and op.groups > 1 and nominal(channels * per_group) < _SMALL_GROUP
    spread = per_group != 1 and not depthwise and not is_scattered
    if spread and result.dtype is DType.I32 and is_exact_in_halves(block, x, w):
        x, w = (converted_view(factor, DType.F16) for factor in (x, w))
        return converted_view(conv(block, op, x, w, TensorType(DType.F32, result.shape)), DType.I32)
    firsts, counts = _live_taps(op, x.shape[2:], w.shape[2:], space)
    taps = bound_index("k", (*counts, channels))
    n, group, output, *position = block.index((batch, op.groups, per_group, *space))
    tap = [first + k for first, k in zip(firsts, taps[:-1], strict=True)]
    at, valid = _met(op, x, position, tap)

    split = None
    if spread and block.options.integers.byte_convolutions and is_deep(channels):
        live = sliced(w, p.Slice((0, 0, *firsts), (outputs, channels, *counts), (1,) * (rank + 2)))
        split = as_bytes(block, x, tuple(range(rank + 2)), live, tuple(range(1, rank + 2)))
    x = split.codes if split else widened_operand(block, x, w, per_group)
    wide = nominal(x.shape[1] if depthwise else channels) >= _CHANNELS_PER_TEST
    if valid and (not (wide or block.options.gathers) or (split and split.totals is not None)):
        blank = split.blank if split else None
        x, valid = with_padding(block, x, op.before, op.after, order, blank), ()
        at = [i + before for i, before in zip(at, op.before, strict=True)]
    elif block.options.gathers and (wide or channels != 1):
        x = as_image(block, x, groups=op.groups if spread else 1)
    else:
        x = as_image(block, x) if wide or split else block.strided(x, order)
    if w.dtype.is_integer and not spread:
        w = converted_view(w, result.dtype)
    w = prepared_weights(block, w) if spread else block.stored(w, (*range(2, rank + 2), 0, 1))

    operand = x.at((n, group * channels + taps[-1], *at))
    weight = w.at((group * per_group + output, taps[-1], *tap))
    value = sum_of_products(
        axes_of(taps), valid, operand, weight, result.dtype, spread=spread, convolves=True
    )
    if split:
        value = split.compensated(value, (0,) * (rank + 2), (group * per_group + output, *[0] * (rank + 1)))
    region = Region.scratch(result.dtype, result.shape, order)
    store = Store(region.buffer, region.offset((n, group * per_group + output, *position)), value)
    block.add((n, *position, group, output), store, w.sources)
    return region.view


def _has_few_outputs(op: p.Conv, w: View) -> bool:
    """Whether they would leave a GPU's tile nearly empty, though the input is large."""
    outputs, channels, *taps = map(nominal, w.shape)
    is_plain = op.groups == 1 and set(op.strides) == {1} and w.dtype.is_float
    return is_plain and outputs < NARROW and 1 < math.prod(taps) <= 2 * channels // outputs


def _by_taps(block: Block, op: p.Conv, x: View, w: View, result: TensorType) -> View:
    """Takes the products of all the taps as the channels of one, which reads `x` once, and adds them up."""
    (outputs, channels, *taps), rank = w.shape, len(op.strides)
    ones, zeros = (1,) * rank, (0,) * rank
    each = reshaped(transposed(w, (*range(2, rank + 2), 0, 1)), (product(taps) * outputs, channels, *ones))
    each = block.stored(each, range(rank + 2))  # As a view, its outputs would come apart into several axes.
    whole = TensorType(result.dtype, (x.shape[0], each.shape[0], *x.shape[2:]))
    terms, tap = (
        conv(block, p.Conv(ones, ones, zeros, zeros, 1), x, each, whole),
        bound_index("f", tuple(taps)),
    )

    def summed(i: Index) -> Scalar:
        at, valid = _met(op, x, i[2:], tap)
        term = terms.at((i[0], ravel((*tap, i[1]), (*taps, outputs)), *at))
        return Fold("add", axes_of(tap), choose(valid, term, number(0, result.dtype)))

    return block.stored(derived(result.dtype, result.shape, summed, [terms]), channels_last(rank + 2))


def conv_gradient(block: Block, op: p.ConvGradient, x: View, g: View, result: TensorType) -> View:
    """Translates the gradient of a convolution's weights.

    The input is read where it lies, with its taps and channels as rows, and the result's gradient takes the
    place of weights.
    """
    if x.size == 0 or g.size == 0:
        return filled(result.shape, 0, result.dtype)
    if block.options.gathers and op.groups > 1 and nominal(result.shape[1]) < _MERGED_CHANNELS:
        return _in_merged_groups(block, op, x, g, result)
    (batch, outputs, *space), channels, rank = g.shape, result.shape[1], len(result.shape)
    per_group, order = outputs // op.groups, channels_last(rank)
    n, *position = depth = bound_index("k", (batch, *space))
    group, output, channel, *tap = block.index((op.groups, per_group, *result.shape[1:]))
    at, valid = _met(op.conv, x, position, tap)
    x, g = widened_operand(block, x, g, per_group), as_image(block, g, groups=op.groups)
    if valid and not block.options.gathers:
        x, valid = with_padding(block, x, op.before, op.after, order), ()
        at = [i + before for i, before in zip(at, op.before, strict=True)]
    operand = as_image(block, x, groups=op.groups).at((n, group * channels + channel, *at))
    weight = g.at((n, group * per_group + output, *position))
    value = sum_of_products(
        axes_of(depth), valid, operand, weight, result.dtype, spread=per_group != 1, convolves=True
    )
    region = Region.scratch(result.dtype, result.shape, (*range(2, rank), 1, 0))
    store = Store(region.buffer, region.offset((group * per_group + output, channel, *tap)), value)
    block.add((*tap, group, channel, output), store, g.sources)
    return region.view


def _in_merged_groups(block: Block, op: p.ConvGradient, x: View, g: View, result: TensorType) -> View:
    """Takes several small groups as one, which tiles do as quickly, and drops the sums that mix two."""
    outputs, channels, *taps = result.shape
    counts = (
        n for n in range(2, op.groups) if op.groups % n == 0 and nominal(channels) * n >= _MERGED_CHANNELS
    )
    count, per_group = next(counts, op.groups), outputs // op.groups
    whole = TensorType(result.dtype, (outputs, channels * count, *taps))
    merged = conv_gradient(block, replace(op, groups=op.groups // count), x, g, whole)
    return merged.moved(result.shape, lambda i: (i[0], i[0] // per_group % count * channels + i[1], *i[2:]))


def _met(op: p.Conv, x: View, position: Sequence[Dim], tap: Sequence[Dim]) -> tuple[list[Dim], Index]:
    """Gives the place in `x` that a tap meets, and the dims that are negative if that is in the padding."""
    moving = zip(position, op.strides, tap, op.dilations, op.before, strict=True)
    at = [i * stride + k * dilation - before for i, stride, k, dilation, before in moving]
    return at, tuple(c for c in within(at, x.shape[2:], op.before, op.after) if not provably_nonnegative(c))


def _live_taps(op: p.Conv, sizes: Shape, taps: Shape, space: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
    """Gives, for each axis, the first tap that can meet the input and the number of taps that can."""
    firsts: list[Dim] = []
    counts: list[Dim] = []
    for size, count, positions, stride, dilation, before in zip(
        sizes, taps, space, op.strides, op.dilations, op.before, strict=True
    ):
        first = -(((positions - 1) * stride - before) // dilation)
        end = (size - 1 + before) // dilation + 1
        if isinstance(first, int) and isinstance(end, int) and isinstance(count, int):
            first = min(max(first, 0), count - 1)
            count = max(min(end, count) - first, 1)
        else:
            first = 0
        firsts.append(first)
        counts.append(count)
    return firsts, counts


def with_padding(
    block: Block,
    x: View,
    before: Sequence[Dim],
    after: Sequence[Dim],
    order: Sequence[int],
    blank: Scalar | None = None,
) -> View:
    """Stores `x` with borders that hold `blank`, or else zero.

    The borders have kernels of their own, so that the kernel that computes `x` can store it in place.
    """
    element = blank or number(0, x.dtype)
    before, after = (0, 0, *before), (0, 0, *after)
    shape = tuple(map(total, zip(before, x.shape, after, strict=True)))
    whole = rest = Region.scratch(x.dtype, shape, order)
    for axis, size in enumerate(x.shape):
        origin = (0,) * len(shape)
        for start, amount in ((0, before[axis]), (before[axis] + size, after[axis])):
            border = rest.part(replaced(origin, axis, start), replaced(rest.shape, axis, amount))
            block.fill(border, View(x.dtype, border.shape, lambda _: element))
        rest = rest.part(replaced(origin, axis, before[axis]), replaced(rest.shape, axis, size))
    block.fill(rest, x)
    return whole.view
