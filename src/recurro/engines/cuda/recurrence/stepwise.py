"""Runs a recurrence as ordinary kernels for each step, with its slots in global memory.

Each weight is then read once a step for all the rows, which wins when there are too many to stay on the chip.
"""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.contraction.bulk.jobs import bulk_jobs
from recurro.engines.cuda.contraction.jobs import contraction_jobs
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Job, parted
from recurro.engines.cuda.maps.emit import generate_map
from recurro.engines.cuda.recurrence.schedule.launched import LaunchedSteps, is_rotated
from recurro.engines.cuda.recurrence.step_places import StepPlaces
from recurro.engines.cuda.scalars import guarded
from recurro.ir.dims import Dim, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Recurrence, Stage, Store, is_reversed
from recurro.lower.scalar import (
    Apply,
    Let,
    Load,
    Position,
    Read,
    Rewriter,
    Scalar,
    added,
    extent,
    moving,
    new_axis,
    position,
)
from recurro.lower.views import converted, number
from recurro.runtime.cuda.commands import Repetition


def stepwise_jobs(kernel: Recurrence, cores: DType | None, context: CudaContext) -> list[Job]:
    """The jobs that set the carries, run each stage of each step as a kernel, and store the final states."""
    steps = _Steps(kernel, cores, context)
    before = [generate_map(x, context) for x in steps.places.paddings()]
    after = []
    for carry in kernel.carries:
        axes = moving(kernel.group, kernel.row, carry.unit)
        if initial := tuple(steps.places.stores(carry.current, position(carry.unit), carry.initial, step=0)):
            before.append(generate_map(Map(axes, initial), context))
        if carry.finals:
            finals = (store.rewritten(steps.places.rewriter(extent(kernel.time))) for store in carry.finals)
            after.append(generate_map(Map(axes, tuple(finals)), context))
    ahead, each = steps.jobs()
    return [*ahead, *before, *each, *after]


class _Steps:
    def __init__(self, kernel: Recurrence, cores: DType | None, context: CudaContext) -> None:
        self._kernel, self._cores = kernel, cores
        self._context = replace(context, namespaces=context.recurrence_namespaces(cores))
        model = LaunchedSteps(kernel, cores, context.target, context.splits, costs_of(context.target))
        shapes = model.shapes(typical(extent(kernel.row)))
        self._bulk = {stage for stage, shape in shapes.items() if model.is_bulk(stage, shape)}
        self._is_rotated = is_rotated(kernel)
        self.places = StepPlaces(kernel, cores, self._bulk, self._is_rotated)

    def jobs(self) -> tuple[list[Job], list[Job]]:
        """Those that pack weights, and the rest.

        If the loop is rotated, each step's first stage is done in the last kernel of the step before it.
        """
        stages, step = self._kernel.stages, new_axis("step", extent(self._kernel.time))
        first, rest = (stages[0], stages[1:]) if self._is_rotated else (None, stages)
        jobs = (self._jobs(x, position(step), first if x is stages[-1] else None) for x in rest)
        ahead, each = parted(job for own in jobs for job in own)
        return ahead, [*(self._jobs(first, 0) if first else ()), Repetition(step, None, each)]

    def _jobs(self, stage: Stage, step: Dim, following: Stage | None = None) -> list[Job]:
        kernel, places = self._kernel, self.places
        own = self._at(stage, step).rewritten(places.rewriter(step))
        stores = self._stores(own, step)
        if following:
            current = {carry.following: carry.current for carry in kernel.carries}
            given: dict[Scalar, Scalar] = {
                Read(current[x.slot], x.unit): converted(x.value, x.slot.dtype)
                for x in own.writes
                if x.slot in current
            }
            later = self._at(following, minimum(step + 1, kernel.time.high))
            later = later.rewritten(places.rewriter(step + 1, given))
            stores += tuple(guarded(x, kernel.time.high - 1 - step) for x in self._stores(later, step + 1))
        if not stores:
            return []
        reads = [x.operand for x in stage.products if isinstance(x.operand, Read)]
        products = tuple(
            replace(x, operand=places.operand(read, step))
            for x, read in zip(stage.products, reads, strict=True)
        )
        contraction = Contraction((kernel.group,), (kernel.row,), stage.unit, products, stores)
        if stage not in self._bulk:
            return contraction_jobs(contraction, self._context, step)
        operands = [places.tiled(read.slot, step) for read in reads]
        return bulk_jobs(contraction, self._cores, self._context, step, operands)

    def _at(self, stage: Stage, step: Dim) -> Stage:
        """The stage's pointwise work in that step."""
        kernel = self._kernel
        time = step + is_reversed(kernel.reverse, position(kernel.group)) * (kernel.time.high - 2 * step)
        return _in_entries(kernel, replace(stage, products=())).rewritten(Rewriter({kernel.time: time}))

    def _stores(self, stage: Stage, step: Dim) -> tuple[Store, ...]:
        writes = (self.places.stores(x.slot, x.unit, x.value, step) for x in stage.writes)
        return (*(store for stores in writes for store in stores), *stage.stores)


def _in_entries(kernel: Recurrence, stage: Stage) -> Stage:
    """Finds a packed row's entry. Past its length the row stays at its last, and stores what is there."""
    if (packing := kernel.packing) is None or kernel.lengths is None:
        return stage
    time, one = Position(position(kernel.time)), number(1, DType.I64)
    entry = added([packing.start, Apply("min", (time, Apply("sub", (kernel.lengths, one))))])
    running = Apply("lt", (time, kernel.lengths))

    def found(x: Scalar) -> Scalar:
        return Let(packing.entry, entry, x) if isinstance(x, Load) and packing.entry in x.symbols else x

    def kept(store: Store) -> Store:
        before = converted(Load(store.buffer, store.offset), store.value.dtype)
        value = Apply("select", (running, store.value, before))
        return replace(store, value=value, indices=((packing.entry, entry),))

    stage = stage.rewritten(Rewriter(replace=found))
    return replace(stage, stores=tuple(map(kept, stage.stores)))
