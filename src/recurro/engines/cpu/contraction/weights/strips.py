"""Packs large weights in strips: a layout that suits every tile, so that a model's variants share one copy.

A panel is as wide as the tile that reads it, and tiles change with a call's shape. A strip holds the weights
of one vector of units and one sum. A tile reads as many strips side by side as it has columns.
"""

from collections.abc import Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.multipliers import Multiplier
from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.contraction.weights.panels import Panels, cases_of, packed_panels
from recurro.ir.dims import Dim, Symbol, substitute
from recurro.lower.kernels import Contraction, Product
from recurro.lower.offsets import nominal, strides
from recurro.lower.scalar import Choose, Load, Position, Rewriter, Scalar, extent, new_axis, position, walk


def strips_of(
    kernel: Contraction, term: Product, tiling: Tiling, multiplier: Multiplier
) -> list[list[Panels]]:
    """For each sum, its strips in each of the product's `cases_of`. They are panels of one vector."""
    cases, narrow = cases_of(kernel.batch, term), replace(tiling, width=1)
    return [
        [_strips(kernel, term.axes, Rewriter(case)(weight), narrow, multiplier) for case in cases]
        for weight in term.weights.values()
    ]


def _strips(
    kernel: Contraction, summed: Sequence[Symbol], weight: Scalar, tiling: Tiling, multiplier: Multiplier
) -> Panels:
    """The axes are renamed by their places, so that equal packings are spelled alike in every kernel."""
    batch = [axis for axis in kernel.batch if axis in weight.symbols]
    renamed = {axis: new_axis(f"a{n}", extent(axis)) for n, axis in enumerate((*batch, *summed))}
    first, span, columns = _matrix_around(weight, list(renamed), kernel.unit, tiling.lanes)
    part, unit = new_axis("part", columns // span), new_axis("unit", span)
    places: dict[Symbol, Dim] = {old: new.dim for old, new in renamed.items()}
    weight = Rewriter({**places, kernel.unit: position(part) * span + unit.dim - first})(weight)
    term = Product(tuple(renamed[axis] for axis in summed), weight, {0: weight})
    whole = replace(kernel, batch=(*(renamed[axis] for axis in batch), part), unit=unit)
    strips = packed_panels(whole, term, tiling, multiplier, staggered=True)
    start = substitute(strips.start, {part: first // span, **{renamed[axis]: axis.dim for axis in batch}})
    return replace(strips, start=start + first % span // tiling.lanes * strips.pitch)


def _matrix_around(weight: Scalar, axes: Sequence[Symbol], unit: Symbol, lanes: int) -> tuple[int, int, int]:
    """A gate's weights are some columns of a matrix, which another variant may multiply by as a whole.

    So all of it is packed. This gives the first of the weight's columns, how many columns make a run of
    vectors, and how many the matrix has. Gates that do not fill their last vectors are runs of their own.
    """
    units = nominal(extent(unit))
    load, *others = (x for x in walk([weight]) if isinstance(x, Load | Choose | Position))
    if not others and isinstance(load, Load) and (steps := strides(load.offset, [unit, *axes])):
        step, *coarser = map(nominal, (*steps, load.buffer.size))
        if step > 0 and (rows := [size for size in coarser if size >= step * units]):
            columns = min(rows) // step
            first = nominal(substitute(load.offset, dict.fromkeys([unit, *axes], 0))) // step % columns
            span = units if first % lanes or units % lanes else columns
            if columns % span == 0 and first % span + units <= span:
                return first, span, columns
    return 0, units, units
