"""Runs a recurrence as ordinary kernels for each step, with its slots in global memory.

Each weight is then read once a step for all the rows, which wins when there are too many to stay on the chip.
"""

from dataclasses import replace

from recurro.engines.cuda.context import HALVES, CudaContext
from recurro.engines.cuda.contraction.jobs import contraction_jobs
from recurro.engines.cuda.contraction.matrices import pitch_for
from recurro.engines.cuda.jobs import Job, parted
from recurro.engines.cuda.maps.emit import generate_map
from recurro.ir.dims import Dim, Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Recurrence, Stage, Store, is_reversed
from recurro.lower.offsets import flat, points
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Let,
    Load,
    Position,
    Read,
    Rewriter,
    Scalar,
    Slot,
    added,
    extent,
    moving,
    new_axis,
    position,
)
from recurro.lower.views import converted, number
from recurro.runtime.cuda.commands import Repeat


def stepwise_jobs(kernel: Recurrence, cores: DType | None, context: CudaContext) -> list[Job]:
    """The jobs that set the carries, run each stage of each step as a kernel, and store the final states."""
    places, step = _Places(kernel, cores), new_axis("step", extent(kernel.time))
    before, after = [], []
    for carry in kernel.carries:
        axes = moving(kernel.group, kernel.row, carry.unit)
        initial = places.stores(carry.current, position(carry.unit), carry.initial, step=0)
        before.append(generate_map(Map(axes, initial), context))
        if carry.finals:
            finals = tuple(store.rewritten(places.rewriter(extent(step))) for store in carry.finals)
            after.append(generate_map(Map(axes, finals), context))
    ahead, each = parted(job for s in kernel.stages for job in _stage_jobs(kernel, s, step, places, context))
    return [*ahead, *before, Repeat(step, None, each), *after]


class _Places:
    """The buffers that hold a recurrence's slots between kernels.

    A carry has two copies, for even and odd steps. An operand may also be kept in 16 bits.
    """

    def __init__(self, kernel: Recurrence, cores: DType | None) -> None:
        self._lines = (kernel.group, kernel.row)
        self._current = {carry.following: carry.current for carry in kernel.carries}
        products = (product for stage in kernel.stages for product in stage.products)
        #: Their rows start at whole words.
        self._operands = {self._home(p.operand.slot) for p in products if isinstance(p.operand, Read)}
        self._narrow = {slot: cores for slot in self._operands if cores in HALVES}
        self._buffers: dict[tuple[Slot, DType], Buffer] = {}

    def stores(self, slot: Slot, unit: Dim, value: Scalar, step: Dim) -> tuple[Store, ...]:
        rounded = converted(value, slot.dtype)
        dtypes = dict.fromkeys((slot.dtype, self._operand_type(slot)))
        return tuple(Store(*self._locate(slot, dtype, unit, step), rounded) for dtype in dtypes)

    def operand(self, read: Read, step: Dim) -> Scalar:
        return Load(*self._locate(read.slot, self._operand_type(read.slot), read.unit, step))

    def rewriter(self, step: Dim) -> Rewriter:
        """A rewriter that turns each read of a slot into a load from its buffer."""

        def loaded(x: Scalar) -> Scalar:
            return Load(*self._locate(x.slot, x.slot.dtype, x.unit, step)) if isinstance(x, Read) else x

        return Rewriter(replace=loaded)

    def _home(self, slot: Slot) -> Slot:
        return self._current.get(slot, slot)

    def _operand_type(self, slot: Slot) -> DType:
        return self._narrow.get(self._home(slot)) or slot.dtype

    def _locate(self, slot: Slot, dtype: DType, unit: Dim, step: Dim) -> tuple[Buffer, Dim]:
        home, pitch = (
            self._home(slot),
            pitch_for(slot.width, dtype) if self._home(slot) in self._operands else slot.width,
        )
        size = points(self._lines) * pitch
        copies = 2 if home in self._current.values() else 1
        buffer = self._buffers.setdefault((home, dtype), Buffer(dtype, copies * size))
        return buffer, (step + (slot is not home)) % copies * size + flat(self._lines) * pitch + unit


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


def _stage_jobs(
    kernel: Recurrence, stage: Stage, step: Symbol, places: _Places, context: CudaContext
) -> list[Job]:
    now = position(step)
    time = now + is_reversed(kernel.reverse, position(kernel.group)) * (step.high - 2 * now)
    products = tuple(
        replace(p, operand=places.operand(p.operand, now))
        for p in stage.products
        if isinstance(p.operand, Read)
    )
    stage = (
        _in_entries(kernel, stage).rewritten(Rewriter({kernel.time: time})).rewritten(places.rewriter(now))
    )
    stores = (*(s for w in stage.writes for s in places.stores(w.slot, w.unit, w.value, now)), *stage.stores)
    if not stores:
        return []
    return contraction_jobs(
        Contraction((kernel.group,), (kernel.row,), stage.unit, products, stores), context, is_repeated=True
    )
