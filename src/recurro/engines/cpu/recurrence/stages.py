"""Rewrites a recurrence as plain maps and contractions over one block of its rows.

A product that needs no state is done ahead, for a whole chunk of steps.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from recurro.engines.cpu.contraction.matrix.schedule import matrix_tiling
from recurro.engines.cpu.contraction.matrix.tiling import MatrixTiling
from recurro.engines.cpu.contraction.multipliers import is_shared
from recurro.engines.cpu.contraction.prefetching import prefetching
from recurro.engines.cpu.contraction.rewrite.widening import with_wide_operands
from recurro.engines.cpu.contraction.schedule import choose_tiling
from recurro.engines.cpu.machine.instruction_sets import ROW_BYTES
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.row_blocks import RowBlock
from recurro.engines.cpu.recurrence.schedule import RecurrenceSchedule
from recurro.ir.dims import Dim, Symbol, bounds, ceil_divide
from recurro.ir.dtype import DType
from recurro.lower.kernels import (
    Contraction,
    Map,
    Product,
    Recurrence,
    Stage,
    Store,
    Write,
    is_reversed,
    sums_of,
)
from recurro.lower.offsets import expected, nominal
from recurro.lower.recurrences.projections import needs_state, resuming
from recurro.lower.rewrite.axes import coalesced, indices_in, joined, without_divisions
from recurro.lower.rewrite.forward import forwarded
from recurro.lower.scalar import (
    Buffer,
    Load,
    Read,
    Rewriter,
    Scalar,
    Sum,
    choose_among,
    extent,
    moving,
    new_axis,
    position,
)
from recurro.lower.views import number

Part = Map | Contraction
_MANY_UNITS = 64
_FEW_VECTORS = 2
#: With this many rows, the matrix unit has nearly whole tiles in each step.
_MANY_ROWS = 12
#: More groups than this are heads.
_DIRECTIONS = 2
_FIRST_TIME = Symbol("first_time", 0)


@dataclass(frozen=True)
class BlockKernels:
    """The kernels of one block: before its first step, for each chunk, for each step, and after the last.

    The loops around them bind the recurrence's group and time, and the symbols of the block and the chunk.
    """

    block: RowBlock
    opening: Sequence[Part]
    ahead: Sequence[Part]
    step: Sequence[Part]
    closing: Sequence[Part]
    #: Two buffers for each carry, which change places after each step.
    state: Sequence[Buffer]
    first_time: Symbol
    times: Symbol


def phases_of(kernel: Recurrence, schedule: RecurrenceSchedule, target: Target) -> BlockKernels:
    """The kernels that take one block of a recurrence's rows through its steps."""
    return _Rewrite(kernel, schedule, target).phases()


def has_many_rows(kernel: Recurrence, schedule: RecurrenceSchedule) -> bool:
    """Whether every call has rows enough for a matrix unit in each step."""
    return min(bounds(extent(kernel.row))[0], _likely_rows(kernel, schedule)) >= _MANY_ROWS


def _likely_rows(kernel: Recurrence, schedule: RecurrenceSchedule) -> int:
    rows = ceil_divide(extent(kernel.row), schedule.blocks)
    return min(expected(rows) or nominal(rows), schedule.most_rows)


def matrix_tiling_of(
    part: Contraction,
    kernel: Recurrence,
    schedule: RecurrenceSchedule,
    target: Target,
) -> MatrixTiling | None:
    """The `matrix_tiling` of one of a recurrence's kernels."""
    steps, rows = (
        expected(extent(kernel.time)) or nominal(extent(kernel.time)),
        _likely_rows(kernel, schedule),
    )
    is_ahead = any(_FIRST_TIME in term.operand.symbols for term in part.products)
    rows = min(rows * steps, schedule.most_chunk_rows) if is_ahead else rows
    threads = schedule.tiled_for * len(kernel.reverse)
    return matrix_tiling(part, target, rows, threads, reused=extent(kernel.time) != 1)


class _Rewrite:
    def __init__(self, kernel: Recurrence, schedule: RecurrenceSchedule, target: Target) -> None:
        self._once = extent(kernel.time) == 1 and kernel.packing is None
        self._kernel, self._schedule, self._target = kernel, schedule, target
        self._block = RowBlock(replace(kernel, lengths=None) if self._once else kernel, schedule)
        self._times = Symbol("chunk_steps", 1, schedule.most_chunk_rows)
        steps, chunk = None if kernel.packing else extent(kernel.time), schedule.chunk
        even = isinstance(chunk, int) and (chunk == 1 or (isinstance(steps, int) and steps % chunk == 0))
        self._step = new_axis("step", chunk if even and not schedule.overlap else self._times.dim)

    def phases(self) -> BlockKernels:
        kernel, block = self._kernel, self._block
        opening: list[Part] = [*block.ordering()]
        ahead: list[Part] = []
        step: list[Part] = [*block.idling()]
        closing: list[Part] = []
        for stage in kernel.stages:
            self._add_stage(stage, ahead, step)
        for carry in kernel.carries:
            unit = position(carry.unit)
            slots = (carry.current, carry.following) if block.ordered else (carry.current,)
            opening.append(self._map(carry.unit, [block.store(Write(s, unit, carry.initial)) for s in slots]))
            if carry.finals:
                last = Read(carry.following if self._once else carry.current, unit)
                at_end = Rewriter(given={Read(carry.current, unit): last})
                closing.append(
                    self._map(carry.unit, [block.store(x.rewritten(at_end)) for x in carry.finals])
                )
        state = [block.buffer(slot) for carry in kernel.carries for slot in (carry.current, carry.following)]
        if self._once:
            # The state then needs no place of its own, and its copies fold into the stages.
            merged = forwarded([*opening, *step, *closing], [store.buffer for store in kernel.stores])
            opening, step, closing, state = [], [x for x in merged if isinstance(x, Part)], [], []
        if self._schedule.overlap is None:
            ahead = self._with_wide_operands(ahead, self._schedule.most_chunk_rows)
            step = self._with_wide_operands(step, self._schedule.most_rows)
        if len(kernel.reverse) > _DIRECTIONS and not self._once:
            step = self._prefetching(step)
        return BlockKernels(block, opening, ahead, step, closing, state, _FIRST_TIME, self._times)

    def _add_stage(self, stage: Stage, ahead: list[Part], step: list[Part]) -> None:
        block = self._block
        products = tuple(term.rewritten(block.rewrite) for term in stage.products)
        stores = (*map(block.store, stage.writes), *map(block.store, stage.stores))
        whole = Contraction(moving(self._kernel.group), moving(block.row), stage.unit, products, stores)
        early = [term for term, was in zip(products, stage.products, strict=True) if not needs_state(was)]
        if early and not self._once and not self._takes_all_at_once(whole):
            whole = self._without(whole, early, ahead, timed=True)
        if whole.products and self._gains_apart(whole):
            whole = self._without(whole, whole.products, step, timed=False)
        step.append(whole if whole.products else self._map(stage.unit, whole.stores))

    def _prefetching(self, step: Sequence[Part]) -> list[Part]:
        """A head's part of a step lies in short runs, which no processor foresees."""
        time, group = self._kernel.time, self._kernel.group
        after = {time: time.dim + 1 - 2 * is_reversed(self._kernel.reverse, group.dim)}
        maps = (x if isinstance(x, Map) else Map((*x.rows, x.unit), x.stores) for x in step)
        return [x for x in prefetching(step, maps, after, self._target) if isinstance(x, Part)]

    def _map(self, unit: Symbol, stores: Sequence[Store]) -> Map:
        return coalesced(without_divisions(Map(moving(self._block.row, unit), tuple(stores))))

    def _with_wide_operands(self, parts: Sequence[Part], most_rows: int) -> list[Part]:
        def room(_: Dim, depth: Dim) -> Buffer:
            return self._block.scratch(DType.F32, most_rows * depth)

        return with_wide_operands(
            parts, self._target, room, self._is_for_matrix_unit, bound=[self._kernel.group]
        )

    def _gains_apart(self, whole: Contraction) -> bool:
        """Whether tiles of one sum, with the gates in a pass of their own, beat tiles of all the sums."""
        totals = sums_of(whole.scalars)
        if self._is_for_matrix_unit(whole):
            return False
        if len(totals) > 1 and self._schedule.threads.members == 1 and totals[0].dtype.is_integer:
            # A tile of bytes keeps the arithmetic busy, so nothing would hide the latency of its few gates.
            return nominal(extent(whole.unit)) >= _MANY_UNITS
        if len(totals) == 1 or bounds(extent(self._block.row))[1] < 4:
            return False
        parts = [part for part, _ in self._bundles(whole, whole.products, timed=False)]
        members, groups = self._schedule.tiled_for, len(self._kernel.reverse)
        together, *apart = (
            choose_tiling(
                x, self._target, self._schedule.likely_rows, threads=members * groups
            ).product_cycles
            for x in (whole, *parts)
        )
        sums = nominal(self._block.rows * extent(whole.unit)) * len(sums_of(whole.scalars))
        return sum(apart) + self._target.costs.meeting_cycles(members, sums) < 0.97 * together

    def _takes_all_at_once(self, whole: Contraction) -> bool:
        """Whether each step had better multiply its own input. Storing the sums would cost more than the
        matrix unit could gain by taking a few steps together."""
        is_full = has_many_rows(self._kernel, self._schedule) and not self._block.ordered
        return is_full and self._is_for_matrix_unit(whole)

    def _is_for_matrix_unit(self, part: Contraction) -> bool:
        """Its tiles take any number of sums, which then share one copy of the operand."""
        schedule = self._schedule
        return not schedule.overlap and bool(matrix_tiling_of(part, self._kernel, schedule, self._target))

    def _without(
        self, whole: Contraction, moved: Sequence[Product], earlier: list[Part], *, timed: bool
    ) -> Contraction:
        """`whole`, less some products, which are added to `earlier` as kernels that store their sums."""
        loads: dict[int, Scalar] = {}
        for part, results in self._bundles(whole, moved, timed=timed):
            earlier.append(part)
            self._block.buffers.append(part.stores[0].buffer)
            loads |= results
        staying = tuple(term for term in whole.products if term not in moved)
        rewrite = resuming(loads, staying, done_first=True)
        return replace(
            whole, products=staying, stores=tuple(store.rewritten(rewrite) for store in whole.stores)
        )

    def _bundles(
        self, whole: Contraction, products: Sequence[Product], *, timed: bool
    ) -> Iterator[tuple[Contraction, dict[int, Scalar]]]:
        """Makes a kernel for each set of sums that the same products feed, with the loads of its results.

        The kernel has the sums as a batch of one sum. If `timed`, it covers all the steps of a chunk.
        """
        bundles: dict[tuple[tuple[Product, ...], DType], list[int]] = {}
        for x in sums_of(whole.scalars):
            if feeding := tuple(term for term in products if x.number in term.weights):
                bundles.setdefault((feeding, x.dtype), []).append(x.number)
        time, unit, schedule = self._kernel.time, whole.unit, self._schedule
        rows = moving(self._step, self._block.row) if timed else whole.rows
        at_step = Rewriter({time: _FIRST_TIME.dim + position(self._step)} if timed else {})
        most_rows = schedule.most_chunk_rows if timed else schedule.most_rows
        for (feeding, dtype), numbers in bundles.items():
            gate = new_axis("gate", len(numbers))
            # A matrix unit stores many rows at once, which must not all fall in the same sets of the cache.
            pitch = (
                len(numbers) * extent(unit) + bool(self._target.matrix_products) * ROW_BYTES // dtype.itemsize
            )
            buffer = Buffer(dtype, most_rows * pitch)
            offset = functools.partial(self._sum_offset, pitch, unit)
            terms = tuple(
                Product(t.axes, at_step(t.operand), {0: _selected(gate, t, numbers)}) for t in feeding
            )
            store = Store(
                buffer,
                offset(self._kept_at(at_step.index(time.dim)) * timed, position(gate)),
                Sum(0, number(0, dtype)),
            )
            part = Contraction((*whole.batch, *moving(gate)), rows, unit, terms, (store,))
            if self._joins_gates(part):
                part = _with_gates_joined(part, gate)
            elif self._is_narrow(part) or self._is_for_matrix_unit(_with_gates_as_sums(part, gate)):
                part = _with_gates_as_sums(part, gate)
            now = self._kept_at(time.dim) * timed
            yield (
                _with_rows_joined(part),
                {n: Load(buffer, offset(now, which)) for which, n in enumerate(numbers)},
            )

    def _joins_gates(self, part: Contraction) -> bool:
        """Whether vectors had better run across the ends of the gates, than leave lanes idle at each."""
        return (
            extent(part.unit) % self._target.lanes(DType.F32) != 0
            and self._schedule.threads.members == 1
            and self._schedule.overlap is None
            and all(term.has_stored_weights for term in part.products)
            and not any(map(is_shared, part.products))
        )

    def _is_narrow(self, part: Contraction) -> bool:
        """Whether a gate alone has too few vectors for a tile."""
        vectors = -(-nominal(extent(part.unit)) // self._target.lanes(part.stores[0].buffer.dtype))
        return vectors <= _FEW_VECTORS and self._schedule.overlap is None

    def _kept_at(self, time: Dim) -> Dim:
        """The place of the sums that were done ahead for a time. With an overlap they go round a ring."""
        return time % self._schedule.most_chunk_rows if self._schedule.overlap else time - _FIRST_TIME.dim

    def _sum_offset(self, pitch: Dim, unit: Symbol, step: Dim, which: Dim) -> Dim:
        return (
            (step * self._block.rows + position(self._block.row)) * pitch
            + which * extent(unit)
            + position(unit)
        )


def _selected(gate: Symbol, term: Product, numbers: Sequence[int]) -> Scalar:
    return choose_among(gate.dim, [term.weights[n] for n in numbers])


def _with_gates_joined(kernel: Contraction, gate: Symbol) -> Contraction:
    if gate not in kernel.batch:
        return kernel
    units = extent(kernel.unit)
    unit = new_axis("unit", extent(gate) * units)
    rewrite = Rewriter({gate: unit.dim // units, kernel.unit: unit.dim - unit.dim // units * units})
    products = tuple(term.rewritten(rewrite) for term in kernel.products)
    stores = tuple(store.rewritten(rewrite) for store in kernel.stores)
    return replace(kernel, batch=kernel.batch[:-1], unit=unit, products=products, stores=stores)


def _with_gates_as_sums(kernel: Contraction, gate: Symbol) -> Contraction:
    if gate not in kernel.batch:
        return kernel
    (store,), gates = kernel.stores, [Rewriter({gate: n}) for n in range(nominal(extent(gate)))]
    products = tuple(
        replace(x, weights={n: at(x.weights[0]) for n, at in enumerate(gates)}) for x in kernel.products
    )
    zero = number(0, store.buffer.dtype)
    stores = tuple(Store(store.buffer, at.index(store.offset), Sum(n, zero)) for n, at in enumerate(gates))
    return replace(kernel, batch=kernel.batch[:-1], products=products, stores=stores)


def _with_rows_joined(kernel: Contraction) -> Contraction:
    offsets = [*(store.offset for store in kernel.stores), *indices_in(x.operand for x in kernel.products)]
    rows, runs = joined(kernel.rows, offsets)
    if len(rows) == len(kernel.rows):
        return kernel
    rewrite = Rewriter({runs[0][0]: 0, runs[0][1]: rows[0].dim})
    products = tuple(term.rewritten(rewrite) for term in kernel.products)
    stores = tuple(store.rewritten(rewrite) for store in kernel.stores)
    return replace(kernel, rows=tuple(rows), products=products, stores=stores)
