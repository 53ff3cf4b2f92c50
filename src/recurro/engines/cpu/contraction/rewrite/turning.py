"""Exchanges the operand and the weights of a shallow product whose result lies along its rows.

The gradient of a weight over a few rows and steps is such a product. Its time is that of storing it, which
takes whole vectors only if they run along the result's own finest axis.
"""

from dataclasses import replace

from recurro.engines.cpu.contraction.matrix.schedule import matrix_tiling
from recurro.engines.cpu.contraction.rewrite.pairs import TermRange, is_paired
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import ceil_divide, minimum, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product, Step, Store, sums_of
from recurro.lower.offsets import flat, nominal, points
from recurro.lower.scalar import Buffer, Load, extent, moving, position
from recurro.runtime.abi import LINE

#: Up to this depth, turning a product beats splitting it.
SHALLOW = 512
#: With so few terms, multiplying in pairs saves less than their copies cost.
_FEW_TERMS = 8


def turned(kernel: Contraction, target: Target) -> list[Step]:
    """The same work with its one row axis as its unit, if it is `SHALLOW`. Empty if that is no better."""
    (term, *others), (total, *more) = kernel.products, sums_of(kernel.scalars)
    if others or more or term.valid or len(kernel.rows) != 1 or not total.dtype.is_float:
        return []
    (row,), weight, copying = kernel.rows, term.weights[total.number], list[Step]()
    if not (
        isinstance(weight, Load)
        and weight.buffer.role != "constant"
        and kernel.unit not in total.start.symbols
        and extent(kernel.unit) != 1
        and nominal(extent(row)) >= target.lanes(total.dtype)
        and all(stride_of(store.offset, row) == 1 for store in kernel.stores)
    ):
        return []
    swapped = Product(term.axes, weight, {total.number: term.operand})
    if whole := TermRange(term.axes, 0, minimum(points(term.axes), SHALLOW), paired=False).product(swapped):
        plain = replace(kernel, rows=(kernel.unit,), unit=row, products=(whole,))
        if matrix_tiling(plain, target):
            return [plain]
    if is_paired(term, target) and nominal(points(term.axes)) > _FEW_TERMS:
        return _in_pairs(replace(kernel, rows=(kernel.unit,), unit=row), term, total.number)
    if stride_of(weight.offset, term.axes[-1]) is None:  # An operand needs that stride.
        axes, depth = (*kernel.batch, *term.axes, kernel.unit), minimum(points(term.axes), SHALLOW)
        copy = Load(Buffer(weight.buffer.dtype, points((*kernel.batch, kernel.unit)) * depth), flat(axes))
        weight, copying = copy, [Map(axes, (Store(copy.buffer, copy.offset, weight),), kernel.sources)]
    product = Product(term.axes, weight, {total.number: term.operand})
    return [*copying, replace(kernel, rows=(kernel.unit,), unit=row, products=(product,))]


def _in_pairs(kernel: Contraction, term: Product, number: int) -> list[Step]:
    """`kernel` has been turned, but for its product. An extra line spreads the copy over the cache."""
    (row,), depth = kernel.rows, points(term.axes)
    terms, pitch = TermRange(term.axes, 0, depth, paired=True), 2 * extent(row) + LINE // 2
    copy = Buffer(DType.BF16, points(kernel.batch) * ceil_divide(minimum(depth, SHALLOW), 2) * pitch)
    at = flat((*kernel.batch, terms.k)) * pitch + 2 * position(row)
    stores = tuple(Store(copy, at + half, terms.of(term.weights[number], half)) for half in range(2))
    product = Product(
        terms.axes, Load(copy, at + terms.half.dim), {number: terms.of(term.operand, terms.half.dim)}
    )
    return [
        Map(moving(*kernel.batch, terms.k, row), stores, kernel.sources),
        replace(kernel, products=(product,)),
    ]
