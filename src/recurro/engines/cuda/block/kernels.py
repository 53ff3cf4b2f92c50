"""Writes one task of a block. A thread computes many results before it stores any, since the compiler
moves no load from shared memory ahead of a store.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from recurro.engines.cuda.block.masks import MaskedScalars
from recurro.engines.cuda.block.products import ProductWriter, sum_at
from recurro.engines.cuda.block.schedule import BlockSchedule
from recurro.engines.cuda.block.spread import BITS, LANE_BITS
from recurro.engines.cuda.block.steps import Copy, PartialFold, most, most_points, padded_flat, rewritten
from recurro.engines.cuda.block.tasks import Task
from recurro.engines.cuda.block.writer import BlockWriter, is_uniform
from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.maps.runs import WIDEST, is_run
from recurro.engines.cuda.scalars import combiner
from recurro.engines.cuda.writer import literal, type_name
from recurro.ir.dims import Dim, Symbol, substitute, symbols_of
from recurro.lower.kernels import Map, Recurrence, Store, relocated
from recurro.lower.scalar import Buffer, Read, Rewriter, extent, new_axis, position
from recurro.ops.primitives.reductions import identity

#: A recurrence computes this many steps before it stores them, and loads this many steps at once.
_STEPS, _RUN = 16, 4
_UNROLLED_STEPS = 64
#: A thread of a map holds no more results than this.
_RESULTS = 32
#: The bytes that one prefetch brings.
_LINE = 64


class TaskWriter:
    """A task with fewer threads than the block takes those of the `slot` of that many, if one is given."""

    def __init__(
        self, code: BlockWriter, task: Task, schedule: BlockSchedule, context: CudaContext, slot: int | None
    ) -> None:
        self._code, self._task, self._schedule, self._context = code, task, schedule, context
        self._spread, self._turns = task.spread, task.spread.turns
        self._scalars = MaskedScalars(code, context.checks, namespaces=context.namespaces)
        threads = task.spread.threads
        self._takes_part = [f"threadIdx.x / {threads} == {slot}"] * (slot is not None)
        self._outer_guards = [x for x in self._spread.guards if is_uniform(x, self._turns)]
        self._guards = [x for x in self._spread.guards if x not in self._outer_guards]

        def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
            return buffer, padded_flat(self._turns) if buffer in schedule.registers else offset

        self._kernel = relocated(rewritten(task.kernel, Rewriter(self._spread.places)), place)

    def write(self) -> None:
        code, kernel = self._code, self._kernel
        with code.when(*self._takes_part), code.over(self._spread.rounds, unrolled=False):
            with code.guarded(self._outer_guards):
                if isinstance(kernel, Recurrence):
                    self._recur(kernel)
                elif isinstance(kernel, Map) and self._task.is_in_order:
                    serial = [axis for axis in kernel.axes if axis not in self._spread.places]
                    with code.guarded(self._guards), code.over(serial, unrolled=False), code.block():
                        self._scalars.store(kernel.stores)
                elif isinstance(kernel, Copy):
                    self._copy()
                elif not isinstance(kernel, PartialFold):
                    writer = (
                        ProductWriter(code, self._task, self._schedule, self._context)
                        if self._task.terms
                        else None
                    )
                    self._map(writer.write() if writer else {})
            if isinstance(kernel, PartialFold):
                self._fold(kernel)

    def _map(self, sums: Mapping[int, str]) -> None:
        code, stores = self._code, self._kernel.stores
        held, turns = sum(x.buffer not in self._schedule.registers for x in stores), self._turns
        while len(turns) > 2 and held * most_points(turns) > _RESULTS:
            turns = turns[1:]
        with code.over(self._turns[: -len(turns)]), code.block():
            arrays = code.results(stores, turns)
            with code.points(turns, self._guards, [store.value for store in stores]):
                scalars = replace(
                    self._scalars, sums={n: sum_at(code, x, self._turns) for n, x in sums.items()}
                )
                for store, array in zip(stores, arrays, strict=True):
                    code.line(f"{code.element(array, turns)} = {scalars(store.value)};")
            for store, array in zip(stores, arrays, strict=True):
                code.put(store, array, turns, self._guards)

    def _fold(self, kernel: PartialFold) -> None:
        code, (store,), spread = self._code, kernel.stores, self._spread
        along = frozenset().union(*(symbols_of(spread.places[axis]) for axis in kernel.folded))
        kept, dtype = [turn for turn in self._turns if turn not in along], store.value.dtype
        totals = code.values(
            type_name(dtype), "totals", [literal(identity(kernel.function, dtype), dtype)] * most_points(kept)
        )
        with code.points(self._turns, spread.guards, [store.value]):
            total = code.element(totals, kept)
            code.line(f"{total} = op::{kernel.function}_({total}, {self._scalars(store.value)});")
        lanes = sum(1 << n for n, bit in enumerate(BITS[:LANE_BITS]) if bit in along)
        code.line(f"fold_lanes<{lanes}>({totals}, {combiner(kernel.function, dtype)});")
        with code.when(f"(threadIdx.x & {lanes}) == 0"):
            code.put(store, totals, kept, [x for x in spread.guards if along.isdisjoint(symbols_of(x))])

    def _recur(self, kernel: Recurrence) -> None:
        code, steps, is_down = self._code, extent(kernel.time), kernel.reverse[0]
        count = max(n for n in range(1, _STEPS + 1) if (isinstance(steps, int) and steps % n == 0) or n == 1)
        run = _RUN if count % _RUN == 0 else 1
        batch, *turns = map(new_axis, ("batch", "quad", "step"), (steps // count, count // run, run))
        time = Rewriter({kernel.time: position(batch) * count + padded_flat(turns)})
        stage = kernel.stages[0].rewritten(time)
        with code.guarded(self._guards):
            held = {
                x.current: code.array(type_name(x.current.dtype.computed_as), "carry") for x in kernel.carries
            }
            for carry in kernel.carries:
                code.line(f"{held[carry.current]} = {self._scalars(carry.initial)};")

            def read(x: Read) -> str:
                return held[x.slot]

            scalars = replace(self._scalars, read=read)
            with code.over([batch], unrolled=most(steps) <= _UNROLLED_STEPS, down=is_down), code.block():
                arrays = code.results(stage.stores, turns)
                with code.points(turns, (), stage.scalars, down=is_down):
                    following = [scalars(write.value) for write in stage.writes]
                    for store, array in zip(stage.stores, arrays, strict=True):
                        code.line(f"{code.element(array, turns)} = {scalars(store.value)};")
                    for name, value in zip(held.values(), following, strict=True):
                        code.line(f"{name} = {value};")
                for store, array in zip(stage.stores, arrays, strict=True):
                    code.put(store, array, turns, ())
            scalars.store([store for carry in kernel.carries for store in carry.finals])

    @property
    def is_direct(self) -> bool:
        """Whether it is a copy that goes to shared memory by itself, with no registers on the way."""
        if not isinstance(kernel := self._kernel, Copy):
            return False
        (store,), last = kernel.stores, self._turns[-1]
        run = WIDEST // store.buffer.dtype.itemsize
        is_wide = extent(last) == run and all(is_run(x.offset, last, run) for x in (store, kernel.source))
        return is_wide and store.buffer in self._schedule.addresses

    def _copy(self) -> None:
        code, kernel = self._code, self._kernel
        assert isinstance(kernel, Copy)
        if not self.is_direct:
            self._load(held := self.room(), self._turns[:-1], self._guards)
            self._store(held, self._turns[:-1], self._guards)
            return
        *outer, last = self._turns
        with code.over(outer), code.guarded(self._guards):
            code.bind(last, "0")
            store, source = kernel.stores[0], kernel.source
            tests = " && ".join(map(code.holds, kernel.conditions)) or "true"
            aligned = code.is_aligned(source.buffer, most(extent(last)))
            ends = [code.address(x.buffer, x.offset) for x in (store, source)]
            code.line(f"fetch_word({', '.join(ends)}, {tests}, {aligned});")

    def prefetch(self) -> None:
        """Brings what a copy would load as far as L2. One thread asks for each line."""
        code, kernel, (*outer, last) = self._code, self._kernel, self._turns
        assert isinstance(kernel, Copy)
        source, is_first = kernel.source, f"threadIdx.x % {_LINE // WIDEST if self.is_direct else 1} == 0"
        with code.when(*self._takes_part), code.over((*self._spread.rounds, *outer)):
            tests = map(code.holds, (*self._spread.guards, *kernel.conditions))
            address = code.address(source.buffer, substitute(source.offset, {last: 0}))
            code.line(f"prefetch({address}, {' && '.join([is_first, *tests])});")

    def room(self, rounds: Sequence[Symbol] = ()) -> str:
        """Declares the registers that a copy passes through."""
        *outer, last = self._turns
        kind = f"Piece<{type_name(self._kernel.stores[0].buffer.dtype)}, {extent(last)}>"
        return self._code.array(kind, "piece", most_points([*rounds, *outer]))

    def start(self, held: str) -> None:
        """Does the first half of a copy that is not direct, into its `room` for all its rounds."""
        with self._code.when(*self._takes_part):
            self._load(held, (*self._spread.rounds, *self._turns[:-1]), self._spread.guards)

    def finish(self, held: str) -> None:
        with self._code.when(*self._takes_part):
            self._store(held, (*self._spread.rounds, *self._turns[:-1]), self._spread.guards)

    def _load(self, held: str, turns: Sequence[Symbol], guards: Sequence[Dim]) -> None:
        code, kernel = self._code, self._kernel
        assert isinstance(kernel, Copy)
        with code.over(turns), code.block():
            code.line(f"{code.element(held, turns)} = {{}};")
            self._move(
                "load",
                code.element(held, turns),
                kernel.source.buffer,
                kernel.source.offset,
                [*guards, *kernel.conditions],
            )

    def _store(self, held: str, turns: Sequence[Symbol], guards: Sequence[Dim]) -> None:
        store: Store = self._kernel.stores[0]
        with self._code.over(turns):
            self._move("store", self._code.element(held, turns), store.buffer, store.offset, guards)

    def _move(self, verb: str, piece: str, buffer: Buffer, offset: Dim, guards: Sequence[Dim]) -> None:
        code, last = self._code, self._turns[-1]
        run, is_store = most(extent(last)), verb == "store"
        with code.guarded(guards):
            if run == 1 or is_run(offset, last, run):
                first = code.address(buffer, substitute(offset, {last: 0}), is_store)
                code.line(f"{piece}.{verb}({first}, {code.is_aligned(buffer, run)});")
                return
            with code.over([last]):
                code.line(
                    f"{piece}.{verb}_one({code.index(last.dim)}, {code.address(buffer, offset, is_store)});"
                )
