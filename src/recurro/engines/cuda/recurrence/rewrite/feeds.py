"""Rewrites a recurrence so that its persistent kernel multiplies the input itself, with no projection."""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.contraction.matrices import fills_words, pitch_for, plain_load
from recurro.engines.cuda.packing import zero
from recurro.engines.cuda.recurrence.rewrite.levels import over_common_axis
from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage
from recurro.engines.cuda.recurrence.schedule.slots import Feed, is_spread
from recurro.ir.dims import Dim, Symbol, stride_of, symbols_of, terms_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Product, Recurrence, Store, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.recurrences.projections import needs_state
from recurro.lower.scalar import Buffer, Read, Rewriter, Scalar, choose, extent, new_axis, position
from recurro.lower.views import converted
from recurro.runtime.cuda.commands import StepChunk


def can_feed(kernel: Recurrence, cores: DType, context: CudaContext) -> bool:
    """Whether it has products that need no state, and they suit the same tensor cores as the others."""
    ahead = [(stage, p) for stage in kernel.stages for p in stage.products if not needs_state(p)]
    if not ahead or cores.itemsize > 2 or context.target.capability < 90:
        return False
    if any(isinstance(stage, RowStage) for stage in kernel.stages):
        return False
    return any(needs_state(p) for stage in kernel.stages for p in stage.products) and all(
        is_spread(stage)
        and not product.valid
        and isinstance(points(product.axes), int)
        and context.multiplied_as(list(product.scalars), cores.accumulated_as) is cores
        and all(x.dtype is cores.accumulated_as for x in sums_of(stage.scalars))
        for stage, product in ahead
    )


def with_feeds(kernel: Recurrence, cores: DType, chunk: StepChunk | None) -> tuple[Recurrence, list[Map]]:
    """The kernel with a `Feed` for each input that it multiplies, and the maps that must copy some first."""
    feeds: dict[Scalar, Feed] = {}
    copies: list[Map] = []

    def fed(product: Product) -> Product:
        if needs_state(product):
            return product
        product = over_common_axis(product)
        (axis,), operand = product.axes, product.operand
        if operand not in feeds:
            if (place := _in_place(kernel, operand, axis, cores)) is None:
                place, copy = _copied(kernel, operand, axis, cores, chunk)
                copies.append(copy)
            feeds[operand] = Feed(cores, extent(axis), place[0], _by_time(kernel, place[1]))
        return replace(product, operand=Read(feeds[operand], position(axis)))

    stages = tuple(replace(x, products=tuple(map(fed, x.products))) for x in kernel.stages)
    return replace(kernel, stages=stages), copies


def _by_time(kernel: Recurrence, offset: Dim) -> Dim:
    packing = kernel.packing
    return Rewriter({packing.entry: packing.at(kernel.time)}).index(offset) if packing else offset


def _in_place(kernel: Recurrence, operand: Scalar, axis: Symbol, cores: DType) -> tuple[Buffer, Dim] | None:
    """The buffer and the offset of the operand's rows, if they are whole words with a stride in time."""
    if (load := plain_load(operand, cores)) is None or not fills_words(extent(axis), cores):
        return None
    start = load.offset - position(axis)
    if axis in symbols_of(start) or stride_of(_by_time(kernel, start), kernel.time) is None:
        return None
    return (load.buffer, start) if all(fills_words(n, cores) for _, n in terms_of(start)) else None


def _copied(
    kernel: Recurrence, operand: Scalar, axis: Symbol, cores: DType, chunk: StepChunk | None
) -> tuple[tuple[Buffer, Dim], Map]:
    """The same for a copy whose rows are padded with zeros, and the map that makes it."""
    padded = new_axis("padded", pitch_for(extent(axis), cores))
    groups = (kernel.group,) * (kernel.group in operand.symbols)
    axes = (*groups, *((kernel.packing.entry,) if kernel.packing else (kernel.time, kernel.row)), padded)
    skipped = 0 if chunk is None else chunk.place.dim * points((*groups, kernel.row, padded))
    value = choose([axis.high - padded.dim], Rewriter({axis: padded.dim})(operand), zero(operand.dtype))
    store = Store(Buffer(cores, points(axes)), skipped + flat(axes), converted(value, cores.computed_as))
    return (store.buffer, store.offset - position(padded)), Map(axes, (store,))
