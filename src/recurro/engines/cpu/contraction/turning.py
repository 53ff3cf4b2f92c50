"""Exchanges the operand and the weights of a shallow product whose result lies along its rows.

The gradient of a weight over a few rows and steps is such a product. Its time is that of storing it, which
takes whole vectors only if they run along the result's own finest axis.
"""

from dataclasses import replace

from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import minimum, stride_of
from recurro.lower.kernels import Contraction, Map, Product, Step, Store, sums_of
from recurro.lower.offsets import flat, nominal, points
from recurro.lower.scalar import Buffer, Load, extent

#: Up to this depth, turning a product beats splitting it.
SHALLOW = 512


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
    if stride_of(weight.offset, term.axes[-1]) is None:  # An operand needs that stride.
        axes, depth = (*kernel.batch, *term.axes, kernel.unit), minimum(points(term.axes), SHALLOW)
        copy = Load(Buffer(weight.buffer.dtype, points((*kernel.batch, kernel.unit)) * depth), flat(axes))
        weight, copying = copy, [Map(axes, (Store(copy.buffer, copy.offset, weight),), kernel.sources)]
    product = Product(term.axes, weight, {total.number: term.operand})
    return [*copying, replace(kernel, rows=(kernel.unit,), unit=row, products=(product,))]
