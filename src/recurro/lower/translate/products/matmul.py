"""Translates matrix products into sums over index maps. Convolutions share its helpers."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import (
    Dim,
    Symbol,
    as_symbol,
    bounds,
    maximum,
    product,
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
from recurro.lower.translate.products.integers import LEAST_DEPTH, as_bytes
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
)
from recurro.ops import primitives as p
from recurro.ops.primitives.views import replaced

#: Fewer results than this leave most of a vector idle.
NARROW = 8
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
        and nominal(rows) >= min(NARROW, nominal(columns))
    ):
        swap = (*range(len(batch)), len(batch) + 1, len(batch))
        flipped = TensorType(result.dtype, (*batch, columns, rows))
        return transposed(_matmul(block, transposed(b, swap), transposed(a, swap), flipped), swap)
    if a.shape[-1] == 1 and order is None:
        return _outer_product(block, a, b, result)
    in_place = block.options.weights_in_place and not _is_constant(block, b) and _has_few_rows(block, b, rows)
    spread, last = columns != 1 and not in_place, len(batch) + 1
    split = as_bytes(block, a, (last,), b, (last - 1,)) if spread and is_deep(a.shape[-1]) else None
    a = split.codes if split else widened_operand(block, a, b, columns)
    if spread and _is_grouped(block, a, b) and not block.has_unit_stride(a, last):
        a = block.stored(a, range(last + 1))
    if columns == 1 and rows != 1:
        b = block.settled(b)  # Each element of `a` is read once, so it is computed where it is used.
    else:
        a, b = block.strided(a), prepared_weights(block, b)
    index, (k,) = block.index(result.shape), bound_index("k", a.shape[-1:])
    operand, weight = a.at((*index[:-1], k)), b.at((*index[:-2], k, index[-1]))
    value = sum_of_products(axes_of([k]), (), operand, weight, result.dtype, spread=spread)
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


def sum_of_products(
    axes: Sequence[Symbol],
    valid: Index,
    operand: Scalar,
    weight: Scalar,
    dtype: DType,
    *,
    spread: bool,
    convolves: bool = False,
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
    return Dot(
        tuple(wholes),
        tuple(substitute(c, places) for c in valid),
        rewrite(operand),
        rewrite(weight),
        convolves,
    )


def widened_operand(block: Block, x: View, weights: View, results: Dim) -> View:
    """Converts `x` to the dtype of its sums, if each element serves enough `results` to pay for
    storing that, and the machine does not multiply it by these `weights` as it is.
    """
    dtype = x.dtype.accumulated_as
    if dtype is x.dtype or block.options.keeps_narrow(x.dtype, weights.dtype):
        return x
    if dtype is DType.I32 and block.options.integers.words and x.dtype is not DType.U16:
        return converted_view(x, DType.I16)
    return (
        converted_view(x, dtype) if block.options.widened_operands and nominal(results) >= 2 * NARROW else x
    )


def converted_view(x: View, dtype: DType) -> View:
    return x if x.dtype is dtype else derived(dtype, x.shape, lambda i: Convert(x.at(i), dtype), [x])


def is_deep(depth: Dim) -> bool:
    return isinstance(depth, int) and depth >= LEAST_DEPTH


def _is_grouped(block: Block, x: View, weights: View) -> bool:
    """Whether the machine takes several neighbouring elements of this operand at a time.

    With other weights than constants, the engine has its own ways to bring bfloat16 side by side, but a
    processor has none for the small products of a chunk.
    """
    if block.options.keeps_narrow(x.dtype, weights.dtype):
        return _is_constant(block, weights) or (block.live_steps is not None and not block.options.blocks)
    integers = block.options.integers
    return x.dtype is integers.bytes or (integers.words and x.dtype is DType.I16)


def prepared_weights(block: Block, view: View) -> View:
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
