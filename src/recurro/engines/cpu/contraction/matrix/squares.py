"""Writes the innermost loop on the matrix unit: the products of a tile's rows with a group of columns."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from recurro.engines.cpu.contraction.matrix.products import MatrixProduct
from recurro.engines.cpu.llvm.matrix_registers import MatrixRegisters
from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Writer


class Squares(NamedTuple):
    """A run of squares along the depth, each of which fills a register. Distances are in bytes."""

    start: LlvmValue
    #: From one row of a square to the next, from one square to the next, and from one term to the next.
    pitch: int
    step: int = 0
    term: Index = 0

    def moved(self, size: Index) -> "Squares":
        return self._replace(start=self.start.code.at(self.start, size))

    def after(self, squares: Index) -> "Squares":
        return self.moved(squares * self.step)


class SquareSums:
    """The registers that hold the sums of so many `strips` of rows by so many `columns`."""

    def __init__(self, code: Writer, product: MatrixProduct, strips: int, columns: int) -> None:
        self._code, self._registers, self._product = code, MatrixRegisters(code), product
        self._cells = list(itertools.product(range(strips), range(columns)))
        free = range(len(self._cells), self._registers.unit.registers)
        self._for_operands, self._for_weights = free[:strips], free[strips:]

    def begin(self, columns: Sequence[Squares | None]) -> None:
        """Starts each column from the sums in memory, or else from zero."""
        for n, (strip, column) in enumerate(self._cells):
            if (sums := columns[column]) is None:
                self._registers.zero(n)
            else:
                self._registers.load(n, sums.after(strip).start, sums.pitch)

    def add(
        self,
        operands: Sequence[Squares],
        weights: Sequence[Squares],
        count: Index,
        pairs: Sequence[tuple[int, int]],
        meanwhile: Callable[[Index], None] | None = None,
    ) -> None:
        """Adds the products of some `pairs` of terms over `count` squares.

        `meanwhile` writes other work for each of them."""
        held: dict[int, tuple[int, int]] = {}

        def loaded(registers: range, factor: Sequence[Squares], n: int, term: int, square: Index) -> int:
            register, run = registers[n % len(registers)], factor[n]
            if held.get(register) != (n, term):
                start = run.after(square).moved(term * run.term).start
                passing = self._product.passing == ("operand" if factor is operands else "weights")
                self._registers.load(register, start, run.pitch, passing=passing)
                held[register] = (n, term)
            return register

        with self._code.loop(0, count) as each:
            for ours, theirs in pairs:
                for n, (strip, column) in enumerate(self._cells):
                    left = loaded(self._for_operands, operands, strip, ours, each.index)
                    right = loaded(self._for_weights, weights, column, theirs, each.index)
                    self._registers.multiply(self._product.instruction, n, left, right)
            if meanwhile:
                meanwhile(each.index)

    def store(self, columns: Sequence[LlvmValue], pitch: Index) -> None:
        """Stores each column from its address on, with rows `pitch` bytes apart."""
        for n, (strip, column) in enumerate(self._cells):
            start = self._code.at(columns[column], strip * self._registers.unit.side * pitch)
            self._registers.store(n, start, pitch)
