"""Writes the products of a task, whose sums then lie in the order of its turns."""

from collections.abc import Mapping

from recurro.engines.cuda.block.group_products import GroupProducts
from recurro.engines.cuda.block.layouts import CORE
from recurro.engines.cuda.block.schedule import BlockSchedule
from recurro.engines.cuda.block.spread import (
    HALF,
    IN_COLUMNS,
    IN_ROWS,
    PAIR,
    SIDE,
    SQUARE,
    Side,
    field,
)
from recurro.engines.cuda.block.steps import most, most_points, padded_flat
from recurro.engines.cuda.block.tasks import ProductTerm, Task, first_of_square
from recurro.engines.cuda.block.writer import BlockWriter
from recurro.engines.cuda.context import HALVES, CudaContext
from recurro.engines.cuda.maps.runs import is_run
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import type_name
from recurro.ir.dims import Dim, Symbol, minimum, provably_nonnegative, stride_of, substitute
from recurro.lower.offsets import is_multiple
from recurro.lower.scalar import Load, extent, new_axis, position
from recurro.lower.views import converted


class SquareProducts:
    def __init__(self, code: BlockWriter, task: Task, schedule: BlockSchedule, context: CudaContext) -> None:
        assert task.spread.sides is not None
        self._code, self._task, self._schedule, self._context = code, task, schedule, context
        self._rows, self._columns = task.spread.sides
        self._scalars = Scalars(code, context.checks)

    def write(self) -> Mapping[int, str]:
        """Gives the array of each sum."""
        code, task = self._code, self._task
        ctypes = {x.number: type_name(x.dtype.accumulated_as) for x in task.terms}
        shape = most_points(task.spread.turns) // 4, 4
        arrays = {n: code.array(ctype, "sums", *shape, zeroed=True) for n, ctype in ctypes.items()}
        grouped = [x for x in task.terms if x.by == "groups" and self._is_on_chip(x)]
        for term in (x for x in task.terms if x not in grouped):
            (self._by_threads if term.by == "threads" else self._by_warps)(term, arrays[term.number])
        if grouped:
            GroupProducts(code, task, self._schedule).write(grouped, arrays)
        return arrays

    def _is_on_chip(self, term: ProductTerm) -> bool:
        return not {term.left.buffer, term.right.buffer}.intersection(self._schedule.spilled)

    def _by_threads(self, term: ProductTerm, sums: str) -> None:
        code, spread = self._code, self._task.spread
        factors = [
            converted(Load(x.buffer, substitute(x.offset, spread.places)), term.dtype)
            for x in (term.left, term.right)
        ]
        with code.over([term.depth], unrolled=False), code.points(spread.turns, spread.guards, factors):
            left, right = map(self._scalars, factors)
            code.line(f"{sum_at(code, sums, spread.turns)} += quick::mul_({left}, {right});")

    def _by_warps(self, term: ProductTerm, sums: str) -> None:
        code, (down, across) = self._code, self._task.spread.turns[:2]
        is_small = most_points((term.squares, down, across)) <= (64 if term.dtype in HALVES else 8)
        is_unrolled = term.left.buffer in self._schedule.registers or (is_small and self._is_on_chip(term))
        with code.over([term.squares], unrolled=is_unrolled):
            left, left_turns = self._squares(term, term.left, self._rows)
            right, right_turns = self._squares(term, term.right, self._columns)
            with code.over((down, across)):
                factors = code.element(left, left_turns), code.element(right, right_turns)
                first = code.index(2 * padded_flat((down, across)))
                code.line(f"multiply({sums} + {first}, {', '.join(factors)});")

    def _squares(self, term: ProductTerm, factor: Load, side: Side) -> tuple[str, list[Symbol]]:
        """Loads a warp's squares of a factor at this depth. Gives their array, and its turns."""
        code, is_left = self._code, side is self._rows
        is_batched = not is_left and not factor.symbols.isdisjoint(self._rows.batch)
        turns = [*[self._rows.turn] * is_batched, side.turn]
        is_split = self._context.precision != "tf32" and factor.buffer.dtype not in HALVES
        kind = f"Square<{type_name(term.dtype)}, {str(is_split).lower()}>"
        squares = code.array(kind, "squares", most_points(turns))
        with code.over(turns), code.block():
            square = code.element(squares, turns)
            if factor.buffer in self._schedule.registers:
                code.line(f"{square}.take({code.address(factor.buffer, first_of_square(self._task, term))});")
            elif not self._load_matrices(term, factor, side, square):
                self._load_elements(term, factor, side, square)
        return squares, turns

    def _load_matrices(self, term: ProductTerm, factor: Load, side: Side, square: str) -> bool:
        """Uses `ldmatrix` if it can. A right factor's quarters come as `mma` pairs them."""
        if term.dtype not in HALVES or factor.buffer not in self._schedule.addresses:
            return False
        code, is_left = self._code, side is self._rows
        lower, deeper = (CORE * field(n, 1) for n in ((3, 4) if is_left else (4, 3)))
        start, size = SQUARE * position(term.squares), most(extent(term.depth))
        last_line, last_depth = side.size - 1, size - 1
        if _has_runs(factor.offset, term.depth):
            verb, line, depth = "load", lower + field(0, 3), start + deeper
            last_depth -= last_depth % CORE
        elif _has_runs(factor.offset, side.axes[-1]) and (
            len(side.axes) == 1 or is_multiple(extent(side.axes[-1]), CORE)
        ):
            verb, line, depth = "load_transposed", lower, start + deeper + field(0, 3)
            last_line -= last_line % CORE
        else:
            return False
        load = self._at(factor, side.at(line)[0] | {term.depth: depth})
        if not self._schedule.is_harmless(load):
            load = self._at(factor, side.at(line, last_line)[0] | {term.depth: minimum(depth, last_depth)})
        code.line(f"{square}.{verb}({code.address(load.buffer, load.offset)});")
        if not provably_nonnegative(extent(term.depth) - start - SQUARE):
            code.line(f"{square}.keep({code.index(extent(term.depth) - start)}, {str(is_left).lower()});")
        return True

    def _at(self, factor: Load, places: Mapping[Symbol, Dim]) -> Load:
        """A right factor has its place in the batch from the rows."""
        return Load(factor.buffer, substitute(factor.offset, {**self._rows.at(0, 0)[0], **places}))

    def _load_elements(self, term: ProductTerm, factor: Load, side: Side, square: str) -> None:
        code, is_left = self._code, side is self._rows
        depth = SQUARE * position(term.squares) + IN_COLUMNS
        places, guards = side.at(IN_ROWS)
        load = self._at(factor, places | {term.depth: depth})
        guards += (x.high - places[x] for x in side.axes if most(x.high) != x.high)
        guards = [term.depth.high - depth, *([] if self._schedule.is_harmless(load) else guards)]
        turns = (SIDE, HALF, PAIR) if is_left or term.dtype not in HALVES else (HALF, SIDE, PAIR)
        values = code.array("f32", "values", most_points(turns), zeroed=True)
        with code.points(turns, [x for x in guards if not provably_nonnegative(x)], [load]):
            code.line(f"{code.element(values, turns)} = {self._scalars(load)};")
        code.line(f"{square}.take({values});")


def sum_at(code: BlockWriter, sums: str, turns: tuple[Symbol, ...]) -> str:
    return f"{sums}[{code.index(padded_flat(turns[:-2]))}][{code.index(padded_flat(turns[-2:]))}]"


def _has_runs(offset: Dim, axis: Symbol) -> bool:
    """Whether each eight points of an axis are the 16 bytes of an aligned word."""
    if stride_of(offset, axis) == 1:
        return is_multiple(offset - axis.dim, CORE)
    word, within = new_axis("word", -(-most(extent(axis)) // CORE)), new_axis("within", CORE)
    return is_run(substitute(offset, {axis: position(word) * CORE + within.dim}), within, CORE)
