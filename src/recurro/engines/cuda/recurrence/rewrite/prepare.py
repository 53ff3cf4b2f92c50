"""Rewrites a recurrence into the forms that GPU schedules take, less the products that can be done ahead."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.engines.cuda.context import HALVES, CudaContext
from recurro.engines.cuda.contraction.jobs import needed
from recurro.engines.cuda.contraction.matrices import pitch_for, stride_along
from recurro.engines.cuda.packing import zero
from recurro.engines.cuda.recurrence.rewrite.feeds import can_feed, with_feeds
from recurro.engines.cuda.recurrence.rewrite.gates import in_gates
from recurro.engines.cuda.recurrence.rewrite.levels import over_common_axis
from recurro.engines.cuda.recurrence.rewrite.operands import with_plain_operands
from recurro.engines.cuda.recurrence.rewrite.row_folds import with_shared_folds
from recurro.engines.cuda.recurrence.rewrite.row_stages import with_row_stages
from recurro.engines.cuda.recurrence.schedule.schedule import GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import width_of
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product, Recurrence, Stage, Store, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.recurrences.projections import needs_state, renumbered, resuming
from recurro.lower.scalar import (
    Buffer,
    Load,
    Rewriter,
    Sum,
    choose,
    extent,
    new_axis,
    position,
)
from recurro.runtime.cuda.commands import GpuTarget, StepChunk


class PersistentForm(NamedTuple):
    """A recurrence that suits a persistent kernel, and the kernels that must run ahead of it."""

    kernel: Recurrence
    ahead: Sequence[Contraction | Map]


class Prepared(NamedTuple):
    """A recurrence in the forms that schedules take.

    If it is `projected`, its input is multiplied ahead, and `stepwise` is what is left for a launch in each
    step. If it is `fed`, the persistent kernel multiplies the input too. `cores` is the type of the factors
    if they go to tensor cores.
    """

    projected: PersistentForm
    fed: PersistentForm | None
    stepwise: Recurrence
    cores: DType | None
    #: The schedules found so far: for a form's kernel, a number of rows, a part of the GPU and some choices.
    quickest: dict[tuple[Recurrence, int, GpuTarget, Hashable], GpuSchedule | None]

    @property
    def kernel(self) -> Recurrence:
        return self.projected.kernel

    @property
    def forms(self) -> list[PersistentForm]:
        return [self.projected, *filter(None, [self.fed])]

    def form(self, feeds: bool) -> PersistentForm:
        return self.forms[feeds]


def prepared(kernel: Recurrence, context: CudaContext, chunk: StepChunk | None = None) -> Prepared:
    """Prepares a recurrence for the GPU.

    With 16-bit weights, projections and exchanged states are rounded to their type.
    """
    cores = _cores(kernel, context)
    half = cores if cores in HALVES else None
    whole = _with_own_sums(in_gates(with_row_stages(kernel)))
    kernel, projections = _with_projections(whole, half, chunk)
    factors = [x for stage in kernel.stages for product in stage.products for x in product.scalars]
    if factors and context.multiplied_as(factors, DType.I32) is DType.I8:
        cores = DType.I8

    def persistent(kernel: Recurrence) -> Recurrence:
        in_chunks = cores is not None and cores.itemsize < 4
        return with_plain_operands(with_shared_folds(_by_time(kernel)), half, in_chunks)

    fed = None
    if cores and can_feed(whole, cores, context):
        whole, copies = with_feeds(whole, cores, chunk)
        fed = PersistentForm(persistent(whole), copies)
    stepwise = with_plain_operands(kernel, half, in_chunks=False)
    return Prepared(PersistentForm(persistent(kernel), projections), fed, stepwise, cores, {})


def projected(kernel: Recurrence, context: CudaContext, chunk: StepChunk | None = None) -> PersistentForm:
    """The recurrence with no other change than that its input is multiplied ahead."""
    cores = _cores(kernel, context)
    return PersistentForm(
        *_with_projections(_with_own_sums(kernel), cores if cores in HALVES else None, chunk)
    )


def _with_own_sums(kernel: Recurrence) -> Recurrence:
    """The kernel without empty stages and needless products, and with no number of a sum in two stages."""
    stages = (renumbered(x, len(kernel.stages), n) for n, x in enumerate(kernel.stages) if width_of(x.unit))
    return replace(kernel, stages=tuple(replace(x, products=needed(x.products, x.scalars)) for x in stages))


def _by_time(kernel: Recurrence) -> Recurrence:
    """A packed recurrence's accesses get a stride along the time, from a start that each row has."""
    if (packing := kernel.packing) is None:
        return kernel
    rewrite = Rewriter({packing.entry: packing.at(kernel.time)})
    return replace(kernel, stages=tuple(stage.rewritten(rewrite) for stage in kernel.stages))


def _cores(kernel: Recurrence, context: CudaContext) -> DType | None:
    weights = [w for stage in kernel.stages for product in stage.products for w in product.weights.values()]
    if not weights or any(total.dtype is not DType.F32 for total in sums_of(kernel.scalars)):
        return None
    dtype = context.multiplied_as(weights, DType.F32)
    return dtype if dtype in HALVES or context.precision == "tf32" else None


def _with_projections(
    kernel: Recurrence, half: DType | None, chunk: StepChunk | None
) -> tuple[Recurrence, list[Contraction]]:
    """Takes out the products that need no state, to be done for many steps at once.

    The stages' sums start from the results. Stages of one width that multiply the same inputs share a
    projection.
    """
    stages = list(kernel.stages)
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    ahead: list[list[Product]] = []
    for n, stage in enumerate(stages):
        ahead.append([product for product in stage.products if not needs_state(product)])
        stages[n] = replace(stage, products=tuple(p for p in stage.products if p not in ahead[n]))
        if ahead[n]:
            alike[width_of(stage.unit), *(over_common_axis(p).operand for p in ahead[n])].append(n)
    projections = []
    for members in alike.values():
        projections.append(_projection(kernel, {stages[n]: ahead[n] for n in members}, half, chunk))
        for n in members:
            stages[n] = _starting_from(stages[n], projections[-1])
    return replace(kernel, stages=tuple(stages)), projections


def _projection(
    kernel: Recurrence, ahead: Mapping[Stage, Sequence[Product]], half: DType | None, chunk: StepChunk | None
) -> Contraction:
    """The contraction that does some stages' products `ahead`.

    It keeps the sums of a unit side by side, and its rows in the order that the operand has them. Its units
    are rounded up to a number that suits cuBLASLt.
    """
    unit = new_axis("padded", pitch_for(extent(next(iter(ahead)).unit)))
    products = []
    for alike in zip(*(map(over_common_axis, of_stage) for of_stage in ahead.values()), strict=True):
        weights = {
            number: choose([stage.unit.high - unit.dim], Rewriter({stage.unit: unit.dim})(w), zero(w.dtype))
            for stage, product in zip(ahead, alike, strict=True)
            for number, w in product.weights.items()
        }
        products.append(replace(alike[0], weights=weights))
    operand = products[0].operand
    rows: tuple[Symbol, ...] = (kernel.packing.entry,) if kernel.packing else (kernel.time, kernel.row)
    if isinstance(operand, Load) and stride_along(operand.offset, rows) is None:
        rows = rows[::-1] if stride_along(operand.offset, rows[::-1]) is not None else rows
    dtypes = {total.number: total.dtype for stage in ahead for total in sums_of(stage.scalars)}
    numbers = dict.fromkeys(number for product in products for number in product.weights)
    axes, stores = (kernel.group, *rows, unit), []
    skipped = 0 if chunk is None else chunk.place.dim * points((kernel.group, kernel.row, unit))
    for dtype in dict.fromkeys(dtypes[number] for number in numbers):
        summed = [number for number in numbers if dtypes[number] is dtype]
        buffer, first = (
            Buffer(half or dtype, points(axes) * len(summed)),
            (skipped + flat(axes)) * len(summed),
        )
        stores += [Store(buffer, first + n, Sum(number, zero(dtype))) for n, number in enumerate(summed)]
    return Contraction((kernel.group,), rows, unit, tuple(products), tuple(stores))


def _starting_from(stage: Stage, projection: Contraction) -> Stage:
    stores = (
        store.rewritten(Rewriter({projection.unit: position(stage.unit)})) for store in projection.stores
    )
    loads = {s.value.number: Load(s.buffer, s.offset) for s in stores if isinstance(s.value, Sum)}
    return stage.rewritten(resuming(loads, stage.products, done_first=False))
