"""Writes one task of a block. A thread computes many results before it stores any, since the compiler
moves no load from shared memory ahead of a store.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from recurro.engines.cuda.block.masks import MaskedScalars
from recurro.engines.cuda.block.products import SquareProducts, sum_at
from recurro.engines.cuda.block.schedule import BlockSchedule
from recurro.engines.cuda.block.spread import BITS, LANE_BITS
from recurro.engines.cuda.block.steps import PartialFold, most, most_points, padded_flat, rewritten
from recurro.engines.cuda.block.tasks import Task
from recurro.engines.cuda.block.writer import BlockWriter, is_uniform
from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.scalars import combiner
from recurro.engines.cuda.writer import literal, type_name
from recurro.ir.dims import Dim, Symbol, symbols_of
from recurro.lower.kernels import Map, Recurrence, relocated
from recurro.lower.scalar import (
    Buffer,
    Check,
    Let,
    Load,
    Read,
    Rewriter,
    Scalar,
    extent,
    new_axis,
    position,
    walk,
)
from recurro.ops.primitives.reductions import identity

#: A recurrence computes this many steps before it stores them, and loads this many steps at once.
_STEPS, _RUN = 16, 4
_UNROLLED_STEPS = 64
#: A thread of a map holds no more results than this.
_RESULTS = 32


class TaskWriter(ABC):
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
        code = self._code
        with code.when(*self._takes_part), code.over(self._rounds, unrolled=False):
            self._round()

    @property
    def _rounds(self) -> Sequence[Symbol]:
        return self._spread.rounds

    @abstractmethod
    def _round(self) -> None:
        """Writes what a thread does in one round."""


class MapWriter(TaskWriter):
    """Writes a map or a contraction."""

    def _round(self) -> None:
        code, task = self._code, self._task
        with code.guarded(self._outer_guards):
            self._map(SquareProducts(code, task, self._schedule, self._context).write() if task.terms else {})

    def _map(self, sums: Mapping[int, str]) -> None:
        code, stores = self._code, self._kernel.stores
        held, turns = sum(x.buffer not in self._schedule.registers for x in stores), self._turns
        values = [store.value for store in stores]
        guards = self._guards_for(values)
        while len(turns) > 2 and held * most_points(turns) > _RESULTS:
            turns = turns[1:]
        with code.over(self._turns[: -len(turns)]), code.block():
            arrays = code.results(stores, turns)
            with code.points(turns, guards, values):
                scalars = replace(
                    self._scalars, sums={n: sum_at(code, x, self._turns) for n, x in sums.items()}
                )
                for store, array in zip(stores, arrays, strict=True):
                    code.line(f"{code.element(array, turns)} = {scalars(store.value)};")
            for store, array in zip(stores, arrays, strict=True):
                code.put(
                    store, array, turns, () if store.buffer in self._schedule.registers else self._guards
                )

    def _guards_for(self, values: Sequence[Scalar]) -> Sequence[Dim]:
        """It is quicker to compute what is not wanted than to skip it, unless that could do harm."""
        scalars = walk(values)
        is_harmless = all(self._schedule.is_harmless(x) for x in scalars if isinstance(x, Load))
        return () if is_harmless and not any(isinstance(x, Check | Let) for x in scalars) else self._guards


class PartialFoldWriter(TaskWriter):
    @cached_property
    def _along(self) -> frozenset[Symbol]:
        """The bits, the turns and the rounds that move along the fold."""
        assert isinstance(self._kernel, PartialFold)
        return frozenset().union(*(symbols_of(self._spread.places[axis]) for axis in self._kernel.folded))

    @property
    def _rounds(self) -> Sequence[Symbol]:
        return [x for x in self._spread.rounds if x not in self._along]

    def _round(self) -> None:
        code, kernel, spread, along = self._code, self._kernel, self._spread, self._along
        assert isinstance(kernel, PartialFold)
        (store,), rounds = kernel.stores, (x for x in spread.rounds if x in along)
        kept, dtype = [turn for turn in self._turns if turn not in along], store.value.dtype
        totals = code.values(
            type_name(dtype), "totals", [literal(identity(kernel.function, dtype), dtype)] * most_points(kept)
        )
        with code.over(rounds, unrolled=False), code.points(self._turns, spread.guards, [store.value]):
            total = code.element(totals, kept)
            code.line(f"{total} = op::{kernel.function}_({total}, {self._scalars(store.value)});")
        lanes = sum(1 << n for n, bit in enumerate(BITS[:LANE_BITS]) if bit in along)
        code.line(f"fold_lanes<{lanes}>({totals}, {combiner(kernel.function, dtype)});")
        with code.when(f"(threadIdx.x & {lanes}) == 0"):
            code.put(store, totals, kept, [x for x in spread.guards if along.isdisjoint(symbols_of(x))])


class OrderedWriter(TaskWriter):
    """Writes a recurrence or a scatter, whose points a thread takes in order."""

    def _round(self) -> None:
        code, kernel = self._code, self._kernel
        with code.guarded(self._spread.guards):
            if isinstance(kernel, Recurrence):
                self._recur(kernel)
                return
            assert isinstance(kernel, Map)
            with (
                code.over((x for x in kernel.axes if x not in self._spread.places), unrolled=False),
                code.block(),
            ):
                self._scalars.store(kernel.stores)

    def _recur(self, kernel: Recurrence) -> None:
        code, steps, is_down = self._code, extent(kernel.time), kernel.reverse[0]
        count = max(n for n in range(1, _STEPS + 1) if (isinstance(steps, int) and steps % n == 0) or n == 1)
        run = _RUN if count % _RUN == 0 else 1
        batch, *turns = map(new_axis, ("batch", "quad", "step"), (steps // count, count // run, run))
        time = Rewriter({kernel.time: position(batch) * count + padded_flat(turns)})
        stage = kernel.stages[0].rewritten(time)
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
