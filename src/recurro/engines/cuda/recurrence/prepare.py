"""Rewrites a recurrence so that every product left in it multiplies one whole slot."""

from dataclasses import replace

from recurro.engines.cuda.context import Context
from recurro.engines.cuda.contraction import contraction_jobs, needed
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.library import pitch_for, stride_along
from recurro.engines.cuda.packing import count, flat, position, zero
from recurro.engines.cuda.recurrence.slots import CHUNK, is_replicated, width_of, writes_to
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, Recurrence, Stage, Store, Write, sums_of
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Load,
    Read,
    Rewriter,
    Scalar,
    Slot,
    Sum,
    choose,
    extent,
    new_axis,
)


def with_projections(
    kernel: Recurrence, half: DType | None, context: Context
) -> tuple[Recurrence, list[Job]]:
    """Products that need no state are done for all steps at once, and their sums start from the result."""
    stages: list[Stage] = []
    jobs: list[Job] = []
    for stage in kernel.stages:
        products = needed(stage.products, stage.scalars)
        ahead = tuple(product for product in products if not isinstance(product.operand, Read))
        stage = replace(stage, products=tuple(product for product in products if product not in ahead))
        if ahead:
            projection = _projection(kernel, stage, ahead, half)
            jobs += contraction_jobs(projection, context)
            stage = _starting_from(stage, projection)
        if width_of(stage.unit):
            stages.append(stage)
    return replace(kernel, stages=tuple(stages)), jobs


def _projection(
    kernel: Recurrence, stage: Stage, products: tuple[Product, ...], half: DType | None
) -> Contraction:
    """It keeps the sums of a unit side by side, and its rows in the order that the operand has them.

    Its units are rounded up to a number that suits cuBLASLt.
    """
    operand, rows = products[0].operand, (kernel.time, kernel.row)
    if isinstance(operand, Load) and stride_along(operand.offset, rows) is None:
        rows = rows[::-1] if stride_along(operand.offset, rows[::-1]) is not None else rows
    unit = new_axis("padded", pitch_for(extent(stage.unit)))
    widen, is_unit = Rewriter({stage.unit: unit.dim}), [stage.unit.high - unit.dim]
    products = tuple(
        replace(p, weights={n: choose(is_unit, widen(w), zero(w.dtype)) for n, w in p.weights.items()})
        for p in products
    )
    dtypes = {total.number: total.dtype for total in sums_of(stage.scalars)}
    numbers = dict.fromkeys(number for product in products for number in product.weights)
    axes, stores = (kernel.group, *rows, unit), []
    for dtype in dict.fromkeys(dtypes[number] for number in numbers):
        alike = [number for number in numbers if dtypes[number] is dtype]
        buffer, first = Buffer(half or dtype, count(axes) * len(alike)), flat(axes) * len(alike)
        stores += [Store(buffer, first + n, Sum(number, zero(dtype))) for n, number in enumerate(alike)]
    return Contraction((kernel.group,), rows, unit, products, tuple(stores))


def _starting_from(stage: Stage, projection: Contraction) -> Stage:
    stores = (
        store.rewritten(Rewriter({projection.unit: position(stage.unit)})) for store in projection.stores
    )
    loads = {s.value.number: Load(s.buffer, s.offset) for s in stores if isinstance(s.value, Sum)}
    remaining = {number for product in stage.products for number in product.weights}

    def started(scalar: Scalar) -> Scalar:
        if not isinstance(scalar, Sum) or scalar.number not in loads:
            return scalar
        load = loads[scalar.number]
        start = load if scalar.start is zero(scalar.dtype) else Apply("add", (scalar.start, load))
        return Sum(scalar.number, start) if scalar.number in remaining else start

    rewrite = Rewriter(replace=started)
    writes = tuple(write.rewritten(rewrite) for write in stage.writes)
    return replace(stage, writes=writes, stores=tuple(store.rewritten(rewrite) for store in stage.stores))


def with_plain_operands(kernel: Recurrence, half: DType | None) -> Recurrence:
    """An operand that is not a whole slot, in order, is first copied to one by a stage of its own."""
    stages = []
    for stage in kernel.stages:
        products = []
        for product in stage.products:
            (axis,) = product.axes
            if not _is_plain(kernel, product, half):
                slot = Slot(product.operand.dtype, width_of(axis))
                stages.append(Stage(axis, (), (Write(slot, position(axis), product.operand),), ()))
                product = replace(product, operand=Read(slot, position(axis)))
            products.append(product)
        stages.append(replace(stage, products=tuple(products)))
    return replace(kernel, stages=tuple(stages))


def _is_plain(kernel: Recurrence, product: Product, half: DType | None) -> bool:
    """A 16-bit operand travels in chunks, so it must also have been written in whole ones."""
    read, (axis,) = product.operand, product.axes
    assert isinstance(read, Read)
    if read.unit != position(axis) or read.slot.width != extent(axis):
        return False
    for stage, write in writes_to(kernel, read.slot) if half else ():
        first, units = write.unit - position(stage.unit), width_of(stage.unit)
        if not is_replicated(stage) and not (
            isinstance(first, int)
            and first % CHUNK == 0
            and (units % CHUNK == 0 or first + units == read.slot.width)
        ):
            return False
    return True
