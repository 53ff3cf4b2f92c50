"""Rewrites a recurrence as plain maps and contractions over one block of its rows.

Slots become buffers. A product that needs no state is done ahead for a whole chunk of steps.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from recurro.engines.cpu.schedule_recurrence import LIKELY_ROWS, RecurrenceSchedule
from recurro.engines.cpu.schedule_tiles import choose_tiling
from recurro.engines.cpu.target import Target
from recurro.ir.dims import Dim, Symbol, bounds
from recurro.ir.dtype import DType
from recurro.lower.axes import coalesced, indices_in, joined
from recurro.lower.forward import forwarded
from recurro.lower.kernels import Contraction, Map, Product, Recurrence, Stage, Store, Write, sums_of
from recurro.lower.offsets import ravel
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
from recurro.lower.views import number

Part = Map | Contraction


@dataclass(frozen=True)
class Phases:
    """The kernels of one block: before its first step, for each chunk, for each step, and after the last.

    Besides the recurrence's group and time they use the symbols here, which the loops around them bind.
    """

    opening: tuple[Part, ...]
    ahead: tuple[Part, ...]
    step: tuple[Part, ...]
    closing: tuple[Part, ...]
    #: The buffers that hold the state and what lies between the kernels.
    scratch: tuple[Buffer, ...]
    #: Pairs of those that change places after each step.
    carries: tuple[tuple[Buffer, Buffer], ...]
    first_row: Symbol
    rows: Symbol
    first_time: Symbol
    times: Symbol


def phases_of(kernel: Recurrence, schedule: RecurrenceSchedule, target: Target) -> Phases:
    return _Rewrite(kernel, schedule, target).phases()


def _position(axis: Symbol) -> Dim:
    return 0 if extent(axis) == 1 else axis.dim


def _longer(*axes: Symbol) -> tuple[Symbol, ...]:
    return tuple(axis for axis in axes if extent(axis) != 1)


class _Rewrite:
    def __init__(self, kernel: Recurrence, schedule: RecurrenceSchedule, target: Target) -> None:
        self._kernel, self._schedule, self._target = kernel, schedule, target
        self._first_row = Symbol("first_row", 0)
        self._rows = Symbol("block_rows", 1, schedule.most_rows)
        self._first_time = Symbol("first_time", 0)
        self._times = Symbol("chunk_steps", 1, schedule.most_chunk_rows)
        steps, chunk = extent(kernel.time), schedule.chunk
        even = isinstance(steps, int) and isinstance(chunk, int) and steps % chunk == 0
        self._row = new_axis("row", schedule.rows if isinstance(schedule.rows, int) else self._rows.dim)
        self._step = new_axis("step", chunk if even else self._times.dim)
        self._slots: dict[Slot, Buffer] = {}
        self._sums: list[Buffer] = []
        first_row = 0 if schedule.blocks == 1 else self._first_row.dim
        self._in_block = Rewriter({kernel.row: first_row + _position(self._row)}, self._load)

    def phases(self) -> Phases:
        kernel, once = self._kernel, extent(self._kernel.time) == 1
        ahead: list[Part] = []
        step: list[Part] = []
        for stage in kernel.stages:
            whole = self._contraction(stage)
            early = [
                term
                for term, was in zip(whole.products, stage.products, strict=True)
                if isinstance(was.operand, Load)
            ]
            if early and not once:
                whole = self._without(whole, early, ahead, timed=True)
            if whole.products and self._gains_apart(whole):
                whole = self._without(whole, whole.products, step, timed=False)
            step.append(whole if whole.products else self._map(stage.unit, whole.stores))
        opening = [
            self._map(c.unit, [self._store(Write(c.current, _position(c.unit), c.initial))])
            for c in kernel.carries
        ]
        closing = [
            self._map(c.unit, [self._store(store) for store in c.finals]) for c in kernel.carries if c.finals
        ]
        carries = tuple((self._buffer(c.current), self._buffer(c.following)) for c in kernel.carries)
        if once:
            # The state then needs no place of its own, and its copies fold into the stages.
            place = dict(carries)
            last = Rewriter(replace=lambda x: Load(place[x.buffer], x.offset) if isinstance(x, Load) else x)
            closing = [
                replace(part, stores=tuple(s.rewritten(last) for s in part.stores)) for part in closing
            ]
            merged = forwarded([*opening, *step, *closing], [store.buffer for store in kernel.stores])
            opening, step, closing, carries = [], [x for x in merged if isinstance(x, Part)], [], ()
        return Phases(
            tuple(opening),
            tuple(ahead),
            tuple(step),
            tuple(closing),
            (*self._slots.values(), *self._sums),
            carries,
            self._first_row,
            self._rows,
            self._first_time,
            self._times,
        )

    def _buffer(self, slot: Slot) -> Buffer:
        return self._slots.setdefault(slot, Buffer(slot.dtype, self._schedule.most_rows * slot.width))

    def _load(self, x: Scalar) -> Scalar:
        if isinstance(x, Read):
            return Load(self._buffer(x.slot), _position(self._row) * x.slot.width + x.unit)
        return x

    def _store(self, result: Store | Write) -> Store:
        if isinstance(result, Store):
            return result.rewritten(self._in_block)
        offset = _position(self._row) * result.slot.width + self._in_block.index(result.unit)
        return Store(self._buffer(result.slot), offset, self._in_block(result.value))

    def _map(self, unit: Symbol, stores: Sequence[Store]) -> Map:
        return coalesced(Map(_longer(self._row, unit), tuple(stores)))

    def _contraction(self, stage: Stage) -> Contraction:
        products = tuple(term.rewritten(self._in_block) for term in stage.products)
        stores = (*map(self._store, stage.writes), *map(self._store, stage.stores))
        return Contraction(_longer(self._kernel.group), _longer(self._row), stage.unit, products, stores)

    def _gains_apart(self, whole: Contraction) -> bool:
        """Whether tiles of one sum, with the gates in a pass of their own, beat tiles of all the sums."""
        if len(sums_of(whole.scalars)) == 1 or bounds(extent(self._row))[1] < 4:
            return False
        parts = [part for part, _ in self._bundles(whole, whole.products, timed=False)]
        together, *apart = (
            choose_tiling(x, self._target, LIKELY_ROWS).product_cycles for x in (whole, *parts)
        )
        return sum(apart) < 0.97 * together

    def _without(
        self, whole: Contraction, moved: Sequence[Product], earlier: list[Part], *, timed: bool
    ) -> Contraction:
        """`whole`, less some products, which are added to `earlier` as kernels that store their sums."""
        loads: dict[int, Scalar] = {}
        for part, results in self._bundles(whole, moved, timed=timed):
            earlier.append(part)
            self._sums.append(part.stores[0].buffer)
            loads |= results
        staying = tuple(term for term in whole.products if term not in moved)

        def resumed(x: Scalar) -> Scalar:
            if not isinstance(x, Sum) or x.number not in loads:
                return x
            start = (
                loads[x.number] if x.start is number(0, x.dtype) else Apply("add", (loads[x.number], x.start))
            )
            return Sum(x.number, start) if any(x.number in term.weights for term in staying) else start

        rewrite = Rewriter(replace=resumed)
        return replace(
            whole, products=staying, stores=tuple(store.rewritten(rewrite) for store in whole.stores)
        )

    def _bundles(
        self, whole: Contraction, products: Sequence[Product], *, timed: bool
    ) -> Iterator[tuple[Contraction, dict[int, Scalar]]]:
        """For each set of sums that the same products feed, a kernel that has them as a batch of one sum, and
        the loads of its results. If `timed`, it covers all the steps of a chunk."""
        bundles: dict[tuple[tuple[Product, ...], DType], list[int]] = {}
        for x in sums_of(whole.scalars):
            if feeding := tuple(term for term in products if x.number in term.weights):
                bundles.setdefault((feeding, x.dtype), []).append(x.number)
        time, unit = self._kernel.time, whole.unit
        rows = _longer(self._step, self._row) if timed else whole.rows
        at_step = Rewriter({time: self._first_time.dim + _position(self._step)} if timed else {})
        for (feeding, dtype), numbers in bundles.items():
            gate = new_axis("gate", len(numbers))
            most = self._schedule.most_chunk_rows if timed else self._schedule.most_rows
            buffer = Buffer(dtype, most * len(numbers) * extent(unit))
            offset = functools.partial(self._sum_offset, gate, unit)
            terms = [Product(t.axes, at_step(t.operand), {0: _selected(gate, t, numbers)}) for t in feeding]
            store = Store(
                buffer, offset(_position(self._step) * timed, _position(gate)), Sum(0, number(0, dtype))
            )
            part = _with_rows_joined(
                Contraction((*whole.batch, *_longer(gate)), rows, unit, tuple(terms), (store,))
            )
            now = (time.dim - self._first_time.dim) * timed
            yield part, {n: Load(buffer, offset(now, which)) for which, n in enumerate(numbers)}

    def _sum_offset(self, gate: Symbol, unit: Symbol, step: Dim, which: Dim) -> Dim:
        index = (step, _position(self._row), which, _position(unit))
        return ravel(index, (1, extent(self._row), extent(gate), extent(unit)))


def _selected(gate: Symbol, term: Product, numbers: Sequence[int]) -> Scalar:
    *others, last = (term.weights[n] for n in numbers)
    return functools.reduce(
        lambda rest, n: choose([n - gate.dim], others[n], rest), reversed(range(len(others))), last
    )


def _with_rows_joined(kernel: Contraction) -> Contraction:
    rows, runs = joined(
        kernel.rows, [kernel.stores[0].offset, *indices_in(t.operand for t in kernel.products)]
    )
    if len(rows) == len(kernel.rows):
        return kernel
    rewrite = Rewriter({runs[0][0]: 0, runs[0][1]: rows[0].dim})
    products = tuple(term.rewritten(rewrite) for term in kernel.products)
    return replace(kernel, rows=tuple(rows), products=products, stores=(kernel.stores[0].rewritten(rewrite),))
