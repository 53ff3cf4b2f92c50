"""Writes the products that four warps do together."""

from collections.abc import Mapping, Sequence

from recurro.engines.cuda.block.layouts import CORE
from recurro.engines.cuda.block.schedule import BlockSchedule
from recurro.engines.cuda.block.spread import BITS, GROUP_BITS, LANE_BITS, SQUARE, Side
from recurro.engines.cuda.block.tasks import ProductTerm, Task, first_of_square
from recurro.engines.cuda.block.writer import BlockWriter
from recurro.engines.cuda.writer import type_name
from recurro.ir.dims import Dim, substitute
from recurro.lower.scalar import Load, extent, position


class GroupProducts:
    def __init__(self, code: BlockWriter, task: Task, schedule: BlockSchedule) -> None:
        assert task.spread.sides is not None
        self._code, self._task, self._schedule = code, task, schedule
        self._rows, self._columns = task.spread.sides

    def write(self, terms: Sequence[ProductTerm], arrays: Mapping[int, str]) -> None:
        """The task's other terms have been added to the `arrays` of the sums already."""
        code = self._code
        begun = {x.number for x in self._task.terms if x not in terms}
        for number in sorted(begun):
            code.line(f"settle({arrays[number]});")
        code.line("begin_group_products();")
        for term in terms:
            with code.over((term.squares, self._rows.turn)), code.block():
                adds = "true" if term.number in begun else f"{code.index(position(term.squares))} > 0"
                self._multiply(term, arrays[term.number], adds)
            begun.add(term.number)
        code.line("commit_group_products(), wait_for_group_products();")
        for array in arrays.values():
            code.line(f"settle({array});")

    def _multiply(self, term: ProductTerm, sums: str, adds: str) -> None:
        code, squares = self._code, extent(self._columns.turn)
        right, is_turned = self._described(term, term.right, self._columns)
        form = [type_name(term.dtype), SQUARE * squares, int(is_turned)]
        if term.left.buffer in self._schedule.registers:
            left = f"*(Word*)({code.address(term.left.buffer, first_of_square(self._task, term))})"
        else:
            left, is_turned = self._described(term, term.left, self._rows)
            form.append(int(is_turned))
        arguments = f"{sums} + {code.index(2 * squares * position(self._rows.turn))}, {left}, {right}, {adds}"
        code.line(f"shared_group_mma<{', '.join(map(str, form))}>({arguments});")

    def _described(self, term: ProductTerm, factor: Load, side: Side) -> tuple[str, bool]:
        """The descriptor of a group's part of a factor at this depth, and whether it is turned."""
        code, layout = self._code, self._schedule.layouts[factor.buffer]

        def offset(line: int) -> Dim:
            places = side.at(line)[0] | {term.depth: SQUARE * position(term.squares)}
            zeros = dict.fromkeys([*BITS[LANE_BITS:GROUP_BITS], self._columns.turn], 0)
            return substitute(substitute(factor.offset, places), zeros)

        arguments = f"{code.pointer(factor.buffer)}, {code.index(offset(0) // CORE)}"
        return f"described_panels<{layout.panel}, {layout.rows}>({arguments})", offset(1) - offset(0) == 1
