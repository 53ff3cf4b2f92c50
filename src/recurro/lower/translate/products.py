"""Translates matrix products and convolutions into sums over index maps."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import (
    Dim,
    Shape,
    Symbol,
    as_symbol,
    bounds,
    maximum,
    product,
    provably_nonnegative,
    substitute,
    symbols_of,
    total,
)
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.lower.kernels import Store
from recurro.lower.offsets import Index, locate, nominal, step_along
from recurro.lower.rewrite.axes import joined
from recurro.lower.scalar import (
    Apply,
    Convert,
    Dot,
    Fold,
    Let,
    Load,
    Number,
    Rewriter,
    Scalar,
    added,
    choose,
    walk,
)
from recurro.lower.translate.block import Block, axes_of, bound_index
from recurro.lower.translate.integers import LEAST_DEPTH, as_bytes
from recurro.lower.views import (
    Region,
    View,
    broadcast,
    converted,
    derived,
    filled,
    number,
    sliced,
    transposed,
    within,
)
from recurro.ops import primitives as p
from recurro.ops.images import channels_last
from recurro.ops.primitives.views import replaced

#: With fewer channels, testing a tap against the border costs more than its products, so padding is stored.
_CHANNELS_PER_TEST = 8
#: Fewer results than this leave most of a vector idle.
_NARROW = 8
_FEW_ROWS = 2


def matmul(
    block: Block, parts: Sequence[View], b: View, result: TensorType, order: Sequence[int] | None = None
) -> View:
    """Translates the product of `parts`, joined along their last axis, with `b`. They are never joined in
    memory.

    The result's axes lie in `order`, if one is given.
    """
    terms, start, rank = [], total(()), len(b.shape)
    for part in parts:
        starts, shape = replaced((0,) * rank, rank - 2, start), replaced(b.shape, rank - 2, part.shape[-1])
        terms.append(_matmul(block, part, sliced(b, p.Slice(starts, shape, (1,) * rank)), result, order))
        start += part.shape[-1]
    if len(terms) == 1:
        return terms[0]
    return derived(result.dtype, result.shape, lambda i: added(x.at(i) for x in terms), terms)


def _matmul(block: Block, a: View, b: View, result: TensorType, order: Sequence[int] | None = None) -> View:
    *batch, rows, columns = result.shape
    if a.shape[-1] == 0:
        return filled(result.shape, 0, result.dtype)
    if bounds(depth := a.shape[-1])[0] < 1 and any(symbol.low == 0 for symbol in symbols_of(depth)):
        # A product has at least one term.
        extra, rank = maximum(1 - depth, 0), len(a.shape)
        a, b = (_with_zeros(block, x, axis, extra) for x, axis in ((a, rank - 1), (b, rank - 2)))
    # A factor that is one number, as a first state of zeros is, makes all the rows or the columns alike.
    if rows != 1 and _is_number(block, a):
        row, one = replace(a, shape=(*batch, 1, a.shape[-1])), TensorType(result.dtype, (*batch, 1, columns))
        return broadcast(_matmul(block, row, b, one), result.shape)
    if columns != 1 and _is_number(block, b):
        column, one = replace(b, shape=(*b.shape[:-1], 1)), TensorType(result.dtype, (*batch, rows, 1))
        return broadcast(_matmul(block, a, column, one), result.shape)
    if (
        _is_constant(block, a)
        and not _is_constant(block, b)
        and nominal(rows) >= min(_NARROW, nominal(columns))
    ):
        swap = (*range(len(batch)), len(batch) + 1, len(batch))
        flipped = TensorType(result.dtype, (*batch, columns, rows))
        return transposed(_matmul(block, transposed(b, swap), transposed(a, swap), flipped), swap)
    if a.shape[-1] == 1 and order is None:
        return _outer_product(block, a, b, result)
    in_place = block.options.weights_in_place and not _is_constant(block, b) and _has_few_rows(block, b, rows)
    spread, last = columns != 1 and not in_place, len(batch) + 1
    split = as_bytes(block, a, (last,), b, (last - 1,)) if spread and _is_deep(a.shape[-1]) else None
    if not (block.options.bfloat16_pairs and a.dtype is b.dtype is DType.BF16):
        a = split.codes if split else _widened(block, a, columns)
    if spread and _is_grouped(block, a) and not block.has_unit_stride(a, last):
        a = block.stored(a, range(last + 1))
    if columns == 1 and rows != 1:
        b = block.settled(b)  # Each element of `a` is read once, so it is computed where it is used.
    else:
        a, b = block.strided(a), _weights(block, b)
    index, (k,) = block.index(result.shape), bound_index("k", a.shape[-1:])
    operand, weight = a.at((*index[:-1], k)), b.at((*index[:-2], k, index[-1]))
    value = _summed(axes_of([k]), (), operand, weight, result.dtype, spread=spread)
    if split:
        value = split.compensated(value, (*index[:-1], 0), (*index[:-2], 0, index[-1]))
    region = Region.scratch(result.dtype, result.shape, order)
    block.add(index, Store(region.buffer, region.offset(index), value), b.sources)
    return region.view


def _outer_product(block: Block, a: View, b: View, result: TensorType) -> View:
    """Translates a product of depth 1, which is far larger than its factors, and so is not stored."""
    a, b = block.settled(a), block.settled(b)

    def at(i: Index) -> Scalar:
        factors = a.at((*i[:-1], 0)), b.at((*i[:-2], 0, i[-1]))
        return Apply("mul", tuple(converted(x, result.dtype) for x in factors))

    return derived(result.dtype, result.shape, at, [a, b])


def _with_zeros(block: Block, x: View, axis: int, count: Dim) -> View:
    """Stores `x` with so many zeros after it along an axis."""
    origin, size = (0,) * len(x.shape), x.shape[axis]
    whole = Region.scratch(x.dtype, replaced(x.shape, axis, size + count))
    zeros = filled(replaced(x.shape, axis, count), 0, x.dtype)
    block.fill(whole.part(origin, x.shape), x)
    block.fill(whole.part(replaced(origin, axis, size), zeros.shape), zeros)
    return whole.view


def conv(block: Block, op: p.Conv, x: View, w: View, result: TensorType) -> View:
    """Translates a convolution. Its result lies channels-last, so vectors run along the output channels
    whatever the width.
    """
    if x.size == 0 or w.size == 0:
        return filled(result.shape, 0, result.dtype)
    batch, outputs, *space = result.shape
    channels, per_group, rank = w.shape[1], outputs // op.groups, len(space)
    order = channels_last(rank + 2)
    depthwise = channels == 1 and op.groups > 1
    spread = per_group != 1 and not depthwise
    firsts, counts = _live_taps(op, x.shape[2:], w.shape[2:], space)
    taps = bound_index("k", (*counts, channels))
    n, group, output, *position = block.index((batch, op.groups, per_group, *space))
    tap = [first + k for first, k in zip(firsts, taps[:-1], strict=True)]
    at, valid = _met(op, x, position, tap)

    split = None
    if spread and block.options.integers.byte_convolutions and _is_deep(channels):
        live = sliced(w, p.Slice((0, 0, *firsts), (outputs, channels, *counts), (1,) * (rank + 2)))
        split = as_bytes(block, x, tuple(range(rank + 2)), live, tuple(range(1, rank + 2)))
    x = split.codes if split else _widened(block, x, per_group)
    wide = nominal(x.shape[1] if depthwise else channels) >= _CHANNELS_PER_TEST
    if valid and (not wide or (split and split.totals is not None)):
        blank = split.blank if split else None
        x, valid = with_padding(block, x, op.before, op.after, order, blank), ()
        at = [i + before for i, before in zip(at, op.before, strict=True)]
    elif (wide or split) and not block.has_unit_stride(x, 1):
        x = block.stored(x, order)
    x = block.strided(x, order)
    if w.dtype.is_integer and not spread:
        w = _converted(w, result.dtype)
    w = _weights(block, w) if spread else block.stored(w, (*range(2, rank + 2), 0, 1))

    operand = x.at((n, group * channels + taps[-1], *at))
    weight = w.at((group * per_group + output, taps[-1], *tap))
    value = _summed(axes_of(taps), valid, operand, weight, result.dtype, spread=spread)
    if split:
        value = split.compensated(value, (0,) * (rank + 2), (group * per_group + output, *[0] * (rank + 1)))
    region = Region.scratch(result.dtype, result.shape, order)
    store = Store(region.buffer, region.offset((n, group * per_group + output, *position)), value)
    block.add((n, *position, group, output), store, w.sources)
    return region.view


def conv_gradient(block: Block, op: p.ConvGradient, x: View, g: View, result: TensorType) -> View:
    """Translates the gradient of a convolution's weights.

    The input is read where it lies, with its taps and channels as rows, and the result's gradient takes the
    place of weights.
    """
    if x.size == 0 or g.size == 0:
        return filled(result.shape, 0, result.dtype)
    (batch, outputs, *space), channels, rank = g.shape, result.shape[1], len(result.shape)
    per_group, order = outputs // op.groups, channels_last(rank)
    n, *position = depth = bound_index("k", (batch, *space))
    group, output, channel, *tap = block.index((op.groups, per_group, *result.shape[1:]))
    at, valid = _met(op.conv, x, position, tap)
    x, g = _widened(block, x, per_group), block.finest(g, order)
    if valid and not block.options.gathers:
        x, valid = with_padding(block, x, op.before, op.after, order), ()
        at = [i + before for i, before in zip(at, op.before, strict=True)]
    operand = block.finest(x, order).at((n, group * channels + channel, *at))
    weight = g.at((n, group * per_group + output, *position))
    value = _summed(axes_of(depth), valid, operand, weight, result.dtype, spread=per_group != 1)
    region = Region.scratch(result.dtype, result.shape, (*range(2, rank), 1, 0))
    store = Store(region.buffer, region.offset((group * per_group + output, channel, *tap)), value)
    block.add((*tap, group, channel, output), store, g.sources)
    return region.view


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


def _summed(
    axes: Sequence[Symbol], valid: Index, operand: Scalar, weight: Scalar, dtype: DType, *, spread: bool
) -> Scalar:
    """Writes a sum of products: as a `Dot` if the operand is `spread` over many results, which is what makes
    tiles pay, and else as a `Fold`.
    """
    if isinstance(operand, Load):
        axes = sorted(axes, key=lambda axis: -abs(step_along(operand.offset, axis)))
    if not (spread and axes):
        a, b = converted(operand, dtype), converted(weight, dtype)
        term = Apply("mul", (choose(valid, a, number(0, dtype)), b))
        return Fold("add", tuple(axes), term) if axes else term
    assert isinstance(operand, Load)
    axes = sorted(axes, key=lambda axis: not any(step_along(condition, axis) for condition in valid))
    wholes, runs = joined(axes, [operand.offset, *valid])
    places = {
        a: i for whole, run in zip(wholes, runs, strict=True) for a, i in locate(whole.dim, run).items()
    }
    rewrite = Rewriter(places)
    return Dot(tuple(wholes), tuple(substitute(c, places) for c in valid), rewrite(operand), rewrite(weight))


def _widened(block: Block, x: View, results: Dim) -> View:
    """Converts `x` to the dtype of its sums, if each element serves enough `results` to pay for
    storing that.
    """
    dtype = x.dtype.accumulated_as
    if dtype is x.dtype:
        return x
    if dtype is DType.I32 and block.options.integers.words and x.dtype is not DType.U16:
        return _converted(x, DType.I16)
    return _converted(x, dtype) if block.options.widened_operands and nominal(results) >= 2 * _NARROW else x


def _converted(x: View, dtype: DType) -> View:
    return x if x.dtype is dtype else derived(dtype, x.shape, lambda i: Convert(x.at(i), dtype), [x])


def _is_deep(depth: Dim) -> bool:
    return isinstance(depth, int) and depth >= LEAST_DEPTH


def _is_grouped(block: Block, x: View) -> bool:
    """Whether the machine takes several neighbouring elements of this operand at a time."""
    integers = block.options.integers
    return x.dtype is integers.bytes or (integers.words and x.dtype is DType.I16)


def _weights(block: Block, view: View) -> View:
    """Prepares the weights of a product. They stay an expression, which packing evaluates, unless they are
    gathered.
    """
    gathered = any(isinstance(x, Let) for x in walk([view.at(block.index(view.shape))]))
    return block.stored(view) if gathered else view


def _has_few_rows(block: Block, b: View, rows: Dim) -> bool:
    """Whether so few rows meet each matrix of `b` that a tile would gain nothing.

    A tile reads weights where they lie only if their sizes are fixed. Others it packs, which takes more rows.
    """
    index = block.index(b.shape)
    varying = b.at(index).symbols
    repeats = (size for at, size in zip(index[:-2], b.shape, strict=False) if as_symbol(at) not in varying)
    is_fixed = isinstance(product(b.shape[-2:]), int)
    return bounds(product((rows, *repeats)))[1] <= (1 if is_fixed else _FEW_ROWS)


def _is_number(block: Block, view: View) -> bool:
    return isinstance(view.at(block.index(view.shape)), Number)


def _is_constant(block: Block, view: View) -> bool:
    leaves = (x for x in walk([view.at(block.index(view.shape))]) if not x.children)
    return all(isinstance(x, Number) or (isinstance(x, Load) and x.buffer.role == "constant") for x in leaves)
