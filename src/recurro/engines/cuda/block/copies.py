"""Writes a copy between global memory and a block's own."""

from collections.abc import Sequence

from recurro.engines.cuda.block.kernels import TaskWriter
from recurro.engines.cuda.block.steps import Copy, most, most_points
from recurro.engines.cuda.maps.runs import WIDEST, is_run
from recurro.engines.cuda.writer import type_name
from recurro.ir.dims import Dim, Symbol, substitute
from recurro.lower.kernels import Store
from recurro.lower.scalar import Load, extent

#: The bytes that one prefetch brings.
_LINE = 64


class CopyWriter(TaskWriter):
    @property
    def _copy(self) -> Copy:
        assert isinstance(self._kernel, Copy)
        return self._kernel

    @property
    def is_direct(self) -> bool:
        """Whether it goes to shared memory by itself, with no registers on the way."""
        (store,), last = self._copy.stores, self._turns[-1]
        run = WIDEST // store.buffer.dtype.itemsize
        is_wide = extent(last) == run and all(is_run(x.offset, last, run) for x in (store, self._copy.source))
        return is_wide and store.buffer in self._schedule.addresses

    @property
    def pieces(self) -> tuple[Symbol, ...]:
        """The rounds and turns that count the pieces that a thread moves."""
        return *self._spread.rounds, *self._turns[:-1]

    def _round(self) -> None:
        code, copy, (*outer, last) = self._code, self._copy, self._turns
        if not self.is_direct:
            self._load(held := self.room(outer), outer)
            self._store(held, outer)
            return
        with code.over(outer), code.guarded(self._spread.guards):
            ends = f"{self._address(copy.stores[0])}, {self._address(copy.source)}"
            exists = " && ".join(map(code.holds, copy.conditions)) or "true"
            code.line(
                f"fetch_word({ends}, {exists}, {code.is_aligned(copy.source.buffer, most(extent(last)))});"
            )

    def prefetch(self) -> None:
        """Brings what it would load as far as L2. One thread asks for each line."""
        code, is_first = self._code, f"threadIdx.x % {_LINE // WIDEST if self.is_direct else 1} == 0"
        with code.when(*self._takes_part), code.over(self.pieces):
            tests = [is_first, *map(code.holds, (*self._spread.guards, *self._copy.conditions))]
            code.line(f"prefetch({self._address(self._copy.source)}, {' && '.join(tests)});")

    def room(self, turns: Sequence[Symbol]) -> str:
        """Declares the registers that the pieces of these turns pass through."""
        kind = f"Piece<{type_name(self._copy.source.buffer.dtype)}, {extent(self._turns[-1])}>"
        return self._code.array(kind, "piece", most_points(turns))

    def start(self, held: str) -> None:
        """Loads all its pieces into their `room`."""
        with self._code.when(*self._takes_part):
            self._load(held, self.pieces)

    def finish(self, held: str) -> None:
        with self._code.when(*self._takes_part):
            self._store(held, self.pieces)

    def _load(self, held: str, turns: Sequence[Symbol]) -> None:
        with self._code.over(turns):
            self._code.line(f"{(piece := self._code.element(held, turns))} = {{}};")
            self._move(f"{piece}.load", self._copy.source, self._copy.conditions)

    def _store(self, held: str, turns: Sequence[Symbol]) -> None:
        with self._code.over(turns):
            self._move(f"{self._code.element(held, turns)}.store", self._copy.stores[0], ())

    def _move(self, method: str, access: Load | Store, conditions: Sequence[Dim]) -> None:
        code, last = self._code, self._turns[-1]
        with code.guarded((*self._spread.guards, *conditions)):
            if (run := most(extent(last))) == 1 or is_run(access.offset, last, run):
                code.line(f"{method}({self._address(access)}, {code.is_aligned(access.buffer, run)});")
                return
            with code.over([last]):
                address = code.address(access.buffer, access.offset, isinstance(access, Store))
                code.line(f"{method}_one({code.index(last.dim)}, {address});")

    def _address(self, access: Load | Store) -> str:
        """That of the first element of a piece."""
        offset = substitute(access.offset, {self._turns[-1]: 0})
        return self._code.address(access.buffer, offset, isinstance(access, Store))
