"""Spreads the points of a kernel over a block's threads.

Each axis becomes an expression in the bits of a thread's number, and in some turns, which are loops that each
thread runs. Two kernels that give a buffer the same such expression leave each element to the same thread.

A matrix is spread as tensor cores hold their sums. A warp takes squares of 16 by 16, and a thread two
neighbours in each quarter of a square.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from recurro.engines.cuda.block.steps import (
    LEAST_SIDE,
    Copy,
    coarsest_first,
    is_in_order,
    most,
    most_points,
)
from recurro.engines.cuda.maps.emit import independent_axes
from recurro.engines.cuda.maps.runs import WIDEST
from recurro.ir.dims import (
    Dim,
    DimFunction,
    Symbol,
    minimum,
    provably_nonnegative,
    stride_of,
    substitute,
    symbols_of,
    terms_of,
    total,
)
from recurro.lower.kernels import Contraction, Kernel, Map, Recurrence, accesses_of, sums_of
from recurro.lower.offsets import is_multiple, points, unravel
from recurro.lower.scalar import extent, moving, new_axis, position

BITS = tuple(new_axis(f"bit{n}", 2) for n in range(10))
LANE_BITS, SQUARE = 5, 16
#: The turns within a square, in the order of the sums of `mma`: left or right, upper or lower, neighbours.
SIDE, HALF, PAIR = (new_axis(name, 2) for name in ("side", "half", "pair"))
#: The most results that a thread has at one time.
_HELD = 64
#: So many warps take rows, if they can. They then form a group, as its tensor cores need.
GROUP, GROUP_BITS = 4, 7
#: So many threads take a copy. Each then has several words, which share the arithmetic of their addresses.
COPYING_THREADS = 128


def field(first: int, count: int) -> Dim:
    """The number that some bits of a thread's number make."""
    return total(bit.dim * (1 << n) for n, bit in enumerate(BITS[first : first + count]))


#: A thread's place in a square.
IN_ROWS, IN_COLUMNS = 8 * HALF.dim + field(2, 3), 8 * SIDE.dim + 2 * field(0, 2) + PAIR.dim


@dataclass(frozen=True)
class Side:
    """The rows of a `batch` of matrices, or the columns. A warp takes the square `first` in each `turn`."""

    axes: tuple[Symbol, ...]
    batch: tuple[Symbol, ...]
    first: Dim
    turn: Symbol

    @property
    def size(self) -> int:
        return most_points(self.axes)

    def at(self, within: Dim, limit: int | None = None) -> tuple[dict[Symbol, Dim], list[Dim]]:
        """The places of its axes at a line of the square, and the guards that hold where that line exists.

        With a `limit`, lines past it are that one.
        """
        squares = -(-self.size // SQUARE)
        member = self.first // squares if self.batch else 0
        line, last = (self.first - member * squares) * SQUARE + within, most_points(self.batch) - 1
        if limit is not None:
            member, line = minimum(member, last), minimum(line, limit)
        places = _unravelled(member, self.batch) | _unravelled(line, self.axes)
        return places, [last - member, self.size - 1 - line]


@dataclass(frozen=True)
class TaskSpread:
    """A thread takes the points at which no guard is negative. Only the first `threads` take any.

    The `turns` are unrolled, within loops over the `rounds`. The last turn runs along neighbours.
    """

    places: Mapping[Symbol, Dim]
    guards: tuple[Dim, ...]
    threads: int
    rounds: tuple[Symbol, ...]
    turns: tuple[Symbol, ...]
    #: The rows and the columns, if it is that of a matrix.
    sides: tuple[Side, Side] | None = None


def spread_of(kernel: Kernel, threads: int) -> TaskSpread:
    if isinstance(kernel, Recurrence):
        axes = moving(kernel.group, kernel.row, kernel.stages[0].unit)
        return _in_runs(coarsest_first(axes, kernel.stores[0].offset), 1, threads, held=1)
    if isinstance(kernel, Contraction):
        return _in_squares(*roles_of(kernel), threads, _HELD // len(sums_of(kernel.scalars)))
    if is_in_order(kernel):
        return _in_runs(independent_axes(kernel), 1, threads, held=1)
    rows, columns = _rows_and_columns(kernel)
    if isinstance(kernel, Copy):
        threads = COPYING_THREADS
    elif is_matrix(rows, columns):
        return _in_squares((), rows, columns, threads, _HELD)
    return _in_runs(kernel.axes, _run_of(kernel, threads), threads, _HELD // len(kernel.stores))


def is_matrix(rows: Iterable[Symbol], columns: Iterable[Symbol]) -> bool:
    return min(most_points(rows), most_points(columns)) >= LEAST_SIDE


def roles_of(kernel: Contraction) -> tuple[tuple[Symbol, ...], tuple[Symbol, ...], tuple[Symbol, ...]]:
    """Its batch, rows and columns. The columns are the side along which its results are neighbours."""
    offset = kernel.stores[0].offset
    axes = coarsest_first(moving(*kernel.batch, *kernel.rows, kernel.unit), offset)
    left = frozenset().union(*(x.operand.symbols for x in kernel.products))
    right = frozenset().union(*(w.symbols for x in kernel.products for w in x.weights.values()))
    rows, columns = (tuple(x for x in axes if x in side) for side in (set(axes) - right, right - left))
    if axes and axes[-1] in rows:
        rows, columns = columns, rows
    return tuple(x for x in axes if x in left & right), rows, columns


def _rows_and_columns(kernel: Map) -> tuple[tuple[Symbol, ...], tuple[Symbol, ...]]:
    """The columns are the last axis, and those before it that lie within one row of the first buffer."""
    axes, store, count = kernel.axes, kernel.stores[0], 1
    while (
        count < len(axes)
        and stride_of(store.offset, axes[-count - 1]) == points(axes[-count:])
        and most_points(axes[-count - 1 :]) <= most(store.buffer.width)
    ):
        count += 1
    return axes[:-count], axes[-count:]


def _run_of(kernel: Map, threads: int) -> int:
    """How many neighbours a thread takes. A copy's are those that one instruction can move."""
    if not kernel.axes:
        return 1
    last, accesses = kernel.axes[-1], accesses_of(kernel)
    run = WIDEST // max(x.buffer.dtype.itemsize for x in accesses)
    even = [extent(last)]
    if isinstance(kernel, Copy):
        is_even = {stride_of(x.offset, last) for x in accesses} == {1}
        is_even = is_even and not any(last in symbols_of(x) for x in kernel.conditions)
        even += [x.offset - last.dim for x in accesses] if is_even else [1]
    else:
        run = min(run, 1 << max(most_points(kernel.axes) // threads, 1).bit_length() - 1)
    while not all(is_multiple(x, run) for x in even):
        run //= 2
    return run


def _in_runs(axes: Sequence[Symbol], run: int, threads: int, held: int) -> TaskSpread:
    count = most_points(axes) // run
    bits = min(max((count - 1).bit_length(), LANE_BITS), threads.bit_length() - 1)
    each, within = -(-count >> bits), new_axis("within", run)
    outer, inner = _cut("run", each, max(held // run, 1))
    number = (_joined(outer, inner) * (1 << bits) + field(0, bits)) * run
    places = _unravelled(number + position(within), axes)
    guards = _guards([count * run - 1 - number], axes, places, within)
    return TaskSpread(places, guards, 1 << bits, moving(outer), (inner, within))


def _in_squares(
    batch: Sequence[Symbol], rows: Sequence[Symbol], columns: Sequence[Symbol], threads: int, held: int
) -> TaskSpread:
    down, across = most_points(batch) * -(-most_points(rows) // SQUARE), -(-most_points(columns) // SQUARE)
    warp_bits = threads.bit_length() - 1 - LANE_BITS

    def cost(bits: tuple[int, int]) -> tuple[int, ...]:
        return -(-down >> bits[0]) * -(-across >> bits[1]), sum(bits), abs((1 << bits[0]) - GROUP)

    tall, wide = min(((a, b) for a in range(warp_bits + 1) for b in range(warp_bits + 1 - a)), key=cost)
    right, beside = _cut("across", -(-across >> wide), max(held // 8, 1))
    lower, below = _cut("down", -(-down >> tall), max(held // 8 // most(extent(beside)), 1))
    top = _joined(lower, below) * (1 << tall) + field(LANE_BITS, tall)
    left = field(LANE_BITS + tall, wide) * points((right, beside)) + _joined(right, beside)
    sides = Side(tuple(rows), tuple(batch), top, below), Side(tuple(columns), (), left, beside)
    (places, guards), (more_places, more_guards) = sides[0].at(IN_ROWS), sides[1].at(IN_COLUMNS)
    places |= more_places
    return TaskSpread(
        places,
        _guards(guards + more_guards, (*batch, *rows, *columns), places, PAIR),
        1 << LANE_BITS + tall + wide,
        moving(lower, right),
        (below, beside, SIDE, HALF, PAIR),
        sides,
    )


def _cut(name: str, count: int, limit: int) -> tuple[Symbol, Symbol]:
    """A round and a turn that together count at least that far."""
    rounds = -(-count // limit)
    return new_axis(f"{name}_round", rounds), new_axis(name, -(-count // rounds))


def _joined(outer: Symbol, inner: Symbol) -> Dim:
    return position(outer) * extent(inner) + position(inner)


def _unravelled(number: Dim, axes: Sequence[Symbol]) -> dict[Symbol, Dim]:
    return dict(zip(axes, unravel(number, [most(extent(axis)) for axis in axes]), strict=True))


def _limits(high: Dim) -> list[Dim]:
    """What an axis must not pass, but for numbers."""
    for monomial, weight in terms_of(high):
        match monomial:
            case (DimFunction("min", left, right) as least,) if weight == 1:
                return [limit for side in (left, right) for limit in _limits(high - least.dim + side)]
    return [] if isinstance(high, int) else [high]


def _guards(
    given: Iterable[Dim], axes: Iterable[Symbol], places: Mapping[Symbol, Dim], run: Symbol
) -> tuple[Dim, ...]:
    """Adds those of the axes whose extents vary. A guard that is alike for a whole run does not name it."""
    found = [*given, *(x - places[axis] for axis in axes for x in _limits(axis.high))]
    size = most(extent(run))

    def shared(guard: Dim) -> Dim:
        first = substitute(guard, {run: 0})
        return first if guard == first - position(run) and is_multiple(first + 1, size) else guard

    return tuple(shared(x) for x in found if not provably_nonnegative(x))
