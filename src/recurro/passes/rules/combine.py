"""Rules that merge neighbouring ops by algebra. They may change the last bits of a result.

The lowering already makes a bias or an activation the epilogue of a product, so those need no rule.
"""

from collections.abc import Sequence

import numpy as np

from recurro.ir.dims import product, total
from recurro.ir.dtype import Array, DType
from recurro.ops import primitives as p
from recurro.ops.array import reduce, squeeze, transpose
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.ops.measuring import measured_symbols
from recurro.ops.primitives.pointwise import GRADIENT_MARKS
from recurro.passes.rules.driver import Rules, emit, made_by
from recurro.passes.rules.mirrored import folded_filters
from recurro.passes.rules.parted import repeated_part_once
from recurro.passes.rules.simplify import slice_of_concat, slice_of_everything, unrepeated

COMBINE = Rules(keeps_gradients=False)
rule = COMBINE.on

#: The most elements in a table of products that takes the place of a table and its weights.
_LARGEST_TABLE = 1 << 22
#: A matrix product with a shorter side gains nothing from tiles.
_LEAST_SIDE = 16


@rule(p.Pointwise)
def scale_into_weights(op: p.Pointwise, *operands: Tensor) -> Tensor | None:
    """(x W + b) s = x (W s) + b s, for one factor per output channel, as in a batch norm."""
    for y, factor in _with_constant(op, operands, "mul", "div"):
        with np.errstate(all="ignore"):
            scaled = _scaled(y, factor if op.function == "mul" else 1 / factor)
        if scaled is not None:
            return scaled
    return None


@rule(p.Pointwise)
def shift_into_bias(op: p.Pointwise, *operands: Tensor) -> Tensor | None:
    """(x W + b) + c = x W + (b + c)."""
    for y, shift in _with_constant(op, operands, "add", "sub"):
        term, bias = _biased(y)
        if bias is not None and bias.shape == shift.shape and _weighted(term):
            return term + _like(y, bias + shift if op.function == "add" else bias - shift)
    return None


@rule(p.Conv)
def pad_into_conv(op: p.Conv, x: Tensor, weights: Tensor) -> Tensor | None:
    if not (found := made_by(x, p.Pad)):
        return None
    pad, (inner,) = found
    if pad.value != 0 or (*pad.before[:2], *pad.after[:2]) != (0,) * 4:
        return None
    before = tuple(map(total, zip(op.before, pad.before[2:], strict=True)))
    after = tuple(map(total, zip(op.after, pad.after[2:], strict=True)))
    return emit(p.Conv(op.strides, op.dilations, before, after, op.groups), inner, weights)


rule(p.Conv)(folded_filters)
rule(p.Matmul)(repeated_part_once)
# Its two parts are as a rule taken apart again.
rule(p.Slice)(slice_of_everything)
rule(p.Slice)(slice_of_concat)


@rule(p.Pointwise)
def softmax_divides_by_at_least_one(op: p.Pointwise, *operands: Tensor) -> Tensor | None:
    """A sum of exp(x - max(x)) has a term of 1. Saying so shows that flushing the others does no harm."""
    summed = made_by(divisor := unrepeated(operands[-1]), p.Reduce) if op.function == "div" else None
    exponent = _operands(summed[1][0], "exp") if summed and summed[0].function == "add" else []
    if not (summed and exponent and (difference := _operands(exponent[0], "sub"))):
        return None
    peak = made_by(unrepeated(difference[1]), p.Reduce)
    is_own_peak = peak and peak[0] == p.Reduce("max", summed[0].axes) and peak[1][0] is difference[0]
    is_softmax = is_own_peak and operands[0] is summed[1][0]
    return operands[0] / pointwise("max", divisor, 1) if is_softmax else None


@rule(p.Pointwise)
def log_of_softmax(op: p.Pointwise, x: Tensor, *others: Tensor) -> Tensor | None:
    """log(exp(z) / sum) = z - log(sum), which stays finite where exp(z) underflows."""
    if op.function != "log":
        return None
    rounded = made_by(x, p.Cast)
    quotient = _operands(
        rounded[1][0] if rounded and rounded[1][0].dtype is x.dtype.computed_as else x, "div"
    )
    if not (quotient and (exponent := _operands(quotient[0], "exp"))):
        return None
    divisor = unrepeated(quotient[1])
    summed = made_by((_operands(divisor, "max") or [divisor])[0], p.Reduce)
    if not (summed and summed[0].function == "add" and summed[1][0] is quotient[0]):
        return None
    result = exponent[0] - pointwise("log", divisor)
    return result if result.dtype is x.dtype else emit(p.Cast(x.dtype), result)


@rule(p.Pointwise)
def one_division_for_each_row(op: p.Pointwise, *operands: Tensor) -> Tensor | None:
    """x / sqrt(v) = x (1 / sqrt(v)), where a norm repeats v along the row. The inverse cannot overflow."""
    if op.function != "div" or operands[0].dtype not in (DType.F32, DType.F64):
        return None
    x, deviation = operands[0], unrepeated(operands[1])
    return x * (1 / deviation) if deviation.shape != x.shape and _operands(deviation, "sqrt") else None


@rule(p.Pointwise)
def no_more_gradients(op: p.Pointwise, x: Tensor, *others: Tensor) -> Tensor | None:
    """Differentiating comes before combining."""
    return x if op.function in GRADIENT_MARKS else None


@rule(p.Reduce)
def sum_into_depth(op: p.Reduce, x: Tensor) -> Tensor | None:
    """A sum of products along their batch is one deeper product, as the gradient of shared weights is."""
    if op.function != "add" or max(op.axes) >= x.rank - 2 or not (found := made_by(x, p.Matmul, sole=True)):
        return None
    a, b = found[1]
    sizes = [y.type.size for y in (x, a, b)]
    if not all(map(x.guards.has_hint, sizes)) or x.guards.hint(sizes[0] - sizes[1] - sizes[2]) <= 0:
        return None
    return reshape(summed_product(a, b, op.axes), [1 if n in op.axes else d for n, d in enumerate(x.shape)])


@rule(p.Reduce)
def sum_of_sums(op: p.Reduce, x: Tensor) -> Tensor | None:
    """A sum of sums along the first axis is one sum, as the gradient of a bias over all steps is."""
    squeezed = made_by(x, p.Reshape, sole=True) if op.function == "add" else None
    found = made_by(squeezed[1][0], p.Reduce, sole=True) if squeezed else None
    if not found or found[0] != p.Reduce("add", (0,)) or found[1][0].shape[1:] != x.shape:
        return None
    return squeeze(reduce("add", found[1][0], [0, *(axis + 1 for axis in op.axes)]), 0)


@rule(p.Reduce)
def sum_of_outer_products(op: p.Reduce, x: Tensor) -> Tensor | None:
    """It is a matrix product, as the gradient of weights is that a cell multiplies and sums by itself."""
    found = made_by(x, p.Pointwise, sole=True) if op.function == "add" else None
    if not found or found[0].function != "mul" or x.dtype not in (DType.F32, DType.F64):
        return None
    a, b = map(unrepeated, found[1])
    if not a.rank == b.rank == x.rank or any(y.shape[n] != x.shape[n] for y in (a, b) for n in op.axes):
        return None
    kept = [n for n in range(x.rank) if n not in op.axes]
    batch = [n for n in kept if a.shape[n] == b.shape[n] == x.shape[n]]
    rows, columns = ([n for n in kept if n not in batch and y.shape[n] != 1] for y in (a, b))
    sizes = [product(x.shape[n] for n in axes) for axes in (rows, columns, op.axes)]
    is_large = all(x.guards.has_hint(size) and x.guards.hint(size) >= _LEAST_SIDE for size in sizes)
    if not is_large or len(order := [*batch, *rows, *columns]) != len(kept):
        return None
    leading, (height, width, depth) = [x.shape[n] for n in batch], sizes
    left = reshape(transpose(a, (*order, *op.axes)), (*leading, height, depth))
    right = reshape(transpose(b, (*batch, *op.axes, *rows, *columns)), (*leading, depth, width))
    result = reshape(left @ right, [*(x.shape[n] for n in order), *(1 for _ in op.axes)])
    return transpose(result, map([*order, *op.axes].index, range(x.rank)))


@rule(p.Matmul)
def one_of_equal_rows(op: p.Matmul, a: Tensor, b: Tensor) -> Tensor | None:
    """Equal rows have equal products, as those of a first state of zeros do."""
    source = unrepeated(a)
    if a.shape[-2] == 1 or source.rank != a.rank or source.shape[-2] != 1:
        return None
    row = broadcast_to(source, (*a.shape[:-2], 1, a.shape[-1]))
    return broadcast_to(emit(op, row, b), (*a.shape[:-1], b.shape[-1]))


@rule(p.Matmul)
def operand_stays_narrow(op: p.Matmul, a: Tensor, b: Tensor) -> Tensor | None:
    """An operand that was widened from the weights' own 16 bits is multiplied as it was, which is exact."""
    found = made_by(a, p.Cast) if a.dtype is b.dtype.computed_as is not b.dtype else None
    return emit(op, found[1][0], b) if found and found[1][0].dtype is b.dtype else None


@rule(p.Matmul)
def product_of_a_table(op: p.Matmul, a: Tensor, b: Tensor) -> Tensor | None:
    """table[i] W = (table W)[i], where a decoder looks up an embedding for each of its live rows."""
    if not (measured_symbols(a.builder) and a.dtype is b.dtype is DType.F32):
        return None
    rows, (depth, width) = a, b.shape[-2:]
    while reshaped := made_by(rows, p.Reshape):
        (rows,) = reshaped[1]
    if not (found := made_by(rows, p.Gather)) or found[0].axis != 0 or len(found[1]) != 2:
        return None
    table, weights = found[1][0].known, unrepeated(b).known
    if (
        table is None
        or weights is None
        or table.shape[1:] != (depth,)
        or weights.shape[-2:] != (depth, width)
    ):
        return None
    if weights.size != depth * width or len(table) * weights.shape[-1] > _LARGEST_TABLE:
        return None
    with np.errstate(all="ignore"):
        products = a.builder.constant(table @ weights.reshape(weights.shape[-2:]))
    return reshape(emit(found[0], products, found[1][1]), (*a.shape[:-1], width))


def summed_product(a: Tensor, b: Tensor, axes: Sequence[int]) -> Tensor:
    """The sum of a @ b along some batch axes, which the result lacks."""
    rows, columns = a.rank - 2, a.rank - 1
    kept = [axis for axis in range(rows) if axis not in axes]
    batch, depth = [a.shape[axis] for axis in kept], product(a.shape[axis] for axis in (*axes, columns))
    left = reshape(transpose(a, (*kept, rows, *axes, columns)), (*batch, a.shape[rows], depth))
    return left @ reshape(transpose(b, (*kept, *axes, rows, columns)), (*batch, depth, b.shape[columns]))


def _operands(x: Tensor, function: str) -> list[Tensor]:
    found = made_by(x, p.Pointwise)
    return list(found[1]) if found and found[0].function == function else []


def _with_constant(
    op: p.Pointwise, operands: tuple[Tensor, ...], commuting: str, other: str
) -> list[tuple[Tensor, Array]]:
    """Each way to read the op as a tensor with a constant on its right, the constant without its repeats."""
    if op.function not in (commuting, other) or not operands[0].dtype.is_float:
        return []
    orders = [operands, operands[::-1]] if op.function == commuting else [operands]
    return [(y, known) for y, c in orders if (known := unrepeated(c).known) is not None]


def _biased(y: Tensor) -> tuple[Tensor, Array | None]:
    """`y` as a tensor plus a constant, if nothing else uses that sum."""
    found = made_by(y, p.Pointwise, sole=True)
    for term, constant in _with_constant(found[0], tuple(found[1]), "add", "sub") if found else ():
        assert found is not None
        return term, constant if found[0].function == "add" else -constant
    return y, None


def _weighted(y: Tensor) -> tuple[p.Primitive, Tensor, Tensor] | None:
    """The product or convolution that only `y` is the result of, with its operand and its weights."""
    for kind in (p.Conv, p.Matmul):
        if found := made_by(y, kind, sole=True):
            op, (x, weights) = found
            return op, x, weights
    return None


def _scaled(y: Tensor, factor: Array) -> Tensor | None:
    term, bias = _biased(y)
    if not (found := _weighted(term)):
        return None
    op, x, weights = found
    stored, channel = unrepeated(weights).known, 1 if isinstance(op, p.Conv) else y.rank - 1
    # Weights of 16 bits would be rounded again.
    if stored is None or weights.dtype is not y.dtype or factor.size != factor.shape[channel]:
        return None
    # A count or a plain sum is exact before it is scaled, and a Floor or an Equal may rely on that.
    if np.array_equal(stored, np.rint(stored)):
        return None
    merged = stored * (factor.swapaxes(0, 1) if isinstance(op, p.Conv) else factor)
    tiny = np.finfo(merged.dtype).tiny
    if not np.isfinite(merged).all() or np.any((np.abs(merged) < tiny) & (np.abs(stored) > np.sqrt(tiny))):
        return None
    result = emit(op, x, _like(weights, merged))
    return result if bias is None else result + _like(y, bias * factor)


def _like(x: Tensor, array: Array) -> Tensor:
    return broadcast_to(x.builder.constant(array), x.shape)
