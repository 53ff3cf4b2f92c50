"""Pairs each kernel with its spread, and finds who multiplies and what can stay in registers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from recurro.engines.cuda.block.layouts import CORE, MatrixLayout
from recurro.engines.cuda.block.spread import (
    BITS,
    GROUP,
    GROUP_BITS,
    HALF,
    IN_COLUMNS,
    LANE_BITS,
    PAIR,
    SIDE,
    SQUARE,
    Side,
    TaskSpread,
    field,
    spread_of,
)
from recurro.engines.cuda.block.steps import (
    Copy,
    PartialFold,
    is_in_order,
    most,
    padded_flat,
)
from recurro.engines.cuda.context import HALVES, CudaContext
from recurro.ir.dims import Dim, Symbol, substitute, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import (
    Contraction,
    Kernel,
    Loop,
    Step,
    Store,
    accesses_of,
    all_kernels,
    loaded,
    relocated,
    stored,
    sums_of,
)
from recurro.lower.offsets import is_multiple
from recurro.lower.scalar import Buffer, Load, extent, new_axis, position

#: Who multiplies: the tensor cores of four warps together, those of each warp, or each thread by itself.
Multiplier: TypeAlias = Literal["groups", "warps", "threads"]


class ProductTerm(NamedTuple):
    """A product that adds to the sum `number`. The left factor has the rows, and the right the columns."""

    number: int
    depth: Symbol
    left: Load
    right: Load
    dtype: DType
    by: Multiplier

    @property
    def squares(self) -> Symbol:
        """The turn that counts the squares along its depth."""
        return new_axis("deep", -(-most(extent(self.depth)) // SQUARE))


@dataclass(frozen=True, eq=False)
class Task:
    """A kernel, whose offsets are those of the block's layouts. A contraction's products are in `terms`."""

    kernel: Kernel
    spread: TaskSpread
    terms: tuple[ProductTerm, ...] = ()

    @cached_property
    def loads(self) -> frozenset[Buffer]:
        return frozenset([*loaded(self.kernel), *(x.buffer for t in self.terms for x in (t.left, t.right))])

    @cached_property
    def stores(self) -> frozenset[Buffer]:
        return frozenset(stored(self.kernel))


@dataclass(frozen=True, eq=False)
class Passes:
    """An inner loop. Couriers make the copies into the block `ahead` of a pass, and those out `behind` it."""

    loop: Loop
    parts: tuple[Part, ...]
    ahead: tuple[Task, ...] = ()
    behind: tuple[Task, ...] = ()

    @property
    def rings(self) -> dict[Buffer, bool]:
        """The tiles that couriers fill or empty, with whether they fill them. Each is a ring."""
        return {x: False for task in self.behind for x in task.loads} | {
            x: True for task in self.ahead for x in task.stores
        }

    @cached_property
    def loads(self) -> frozenset[Buffer]:
        return frozenset().union(*(x.loads for x in (*self.ahead, *self.parts, *self.behind)))

    @cached_property
    def stores(self) -> frozenset[Buffer]:
        return frozenset().union(*(x.stores for x in (*self.ahead, *self.parts, *self.behind)))


@dataclass(frozen=True)
class Barrier:
    """All the threads meet, once their copies have arrived."""

    loads: frozenset[Buffer] = frozenset()
    stores: frozenset[Buffer] = frozenset()


Part: TypeAlias = Task | Passes | Barrier


def tasks_in(parts: Iterable[Part]) -> Iterator[Task]:
    for part in parts:
        if isinstance(part, Passes):
            yield from tasks_in((*part.ahead, *part.parts, *part.behind))
        elif isinstance(part, Task):
            yield part


def as_tasks(
    steps: Sequence[Step], outer: Collection[Buffer], threads: int, context: CudaContext
) -> tuple[list[Part], dict[Buffer, MatrixLayout]]:
    """Also gives the layout of each buffer but the `outer` ones, which are in global memory."""
    tasks = {kernel: _task(kernel, outer, threads, context) for kernel in all_kernels(steps)}
    own = (buffer for kernel in tasks for buffer in stored(kernel) if buffer not in outer)
    layouts = {buffer: MatrixLayout.of(buffer) for buffer in own}

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        return buffer, layouts[buffer].place(offset) if buffer in layouts else offset

    def part(step: Step) -> Part:
        if isinstance(step, Loop):
            return Passes(step, tuple(map(part, step.steps)))
        assert isinstance(step, Kernel)
        task = tasks[step]
        terms = (
            x._replace(left=Load(*place(*x.left.parts)), right=Load(*place(*x.right.parts)))
            for x in task.terms
        )
        return Task(relocated(task.kernel, place), task.spread, tuple(terms))

    return list(map(part, steps)), layouts


def _task(kernel: Kernel, outer: Collection[Buffer], threads: int, context: CudaContext) -> Task:
    spread = spread_of(kernel, threads)
    if not isinstance(kernel, Contraction):
        return Task(kernel, spread)
    assert spread.sides is not None
    rows, columns = spread.sides
    terms, summed_as = [], sums_of(kernel.scalars)[0].dtype
    for product in kernel.products:
        for number, weight in product.weights.items():
            left, right = product.operand, weight
            assert isinstance(left, Load) and isinstance(right, Load)
            if not (right.symbols.isdisjoint(rows.axes) and left.symbols.isdisjoint(columns.axes)):
                left, right = right, left
            dtypes = {left.buffer.dtype, right.buffer.dtype}
            dtype = dtypes.pop() if len(dtypes) == 1 and dtypes <= set(HALVES) else summed_as
            is_exact = dtype not in (*HALVES, DType.F32) or (
                dtype is DType.F32 and context.precision == "fp32"
            )
            term = ProductTerm(
                number, product.axes[0], left, right, dtype, "threads" if is_exact else "warps"
            )
            is_own = left.buffer not in outer and right.buffer not in outer
            if context.target.capability == 90 and is_own and _suits_groups(term, spread):
                term = term._replace(by="groups")
            terms.append(term)
    return Task(replace(kernel, products=()), spread, tuple(terms))


def _suits_groups(term: ProductTerm, spread: TaskSpread) -> bool:
    assert spread.sides is not None
    rows, columns = spread.sides
    warps = field(LANE_BITS, GROUP_BITS - LANE_BITS)
    return (
        term.dtype in HALVES
        and not spread.guards
        and not rows.batch
        and extent(columns.turn) in (1, 2, 4, 8)
        and is_multiple(rows.first - warps, GROUP)
        and symbols_of(rows.first - warps).isdisjoint(BITS)
        and isinstance(extent(term.depth), int)
        and is_multiple(extent(term.depth), SQUARE)
        and _lies_in_panels(term.left, rows, term.depth)
        and _lies_in_panels(term.right, columns, term.depth)
    )


def _lies_in_panels(factor: Load, side: Side, depth: Symbol) -> bool:
    """Whether a factor is a plain part of its buffer, or of that transposed, that begins with a panel."""
    layout, line = MatrixLayout.of(factor.buffer), padded_flat(side.axes)
    for row, column in ((line, depth.dim), (depth.dim, line)):
        start = factor.offset - row * layout.width - column
        if (
            layout.panel
            and isinstance(start, int)
            and start % layout.panel == start // layout.width % CORE == 0
        ):
            return start % layout.width + most(column) < layout.width
    return False


def _factor_turns(task: Task, term: ProductTerm) -> tuple[Symbol, ...]:
    """The turns of a thread's part of a left factor. They are those of a warp that has whole rows."""
    return task.spread.turns[0], term.squares, SIDE, HALF, PAIR


def first_of_square(task: Task, term: ProductTerm) -> Dim:
    """Where the present square of a left factor begins, if that lies in registers."""
    return substitute(padded_flat(_factor_turns(task, term)), {SIDE: 0, HALF: 0, PAIR: 0})


def private_buffers(parts: Iterable[Part], own: Collection[Buffer]) -> dict[Buffer, int]:
    """The buffers of which each element is touched by one thread only, with how many elements each has."""
    accesses: defaultdict[Buffer, set[_Access | None]] = defaultdict(set)
    for task in tasks_in(parts):
        kernel, spread = task.kernel, task.spread
        is_plain = not is_in_order(kernel) and not isinstance(kernel, Copy)
        for x in accesses_of(kernel):
            is_own = is_plain and not (isinstance(kernel, PartialFold) and isinstance(x, Store))
            accesses[x.buffer].add(_access(x.offset, spread, spread.turns) if is_own else None)
        for term in task.terms:
            offset = substitute(term.left.offset, {term.depth: SQUARE * position(term.squares) + IN_COLUMNS})
            is_own = extent(term.depth) == SQUARE * extent(term.squares) and term.by != "threads"
            accesses[term.left.buffer].add(
                _access(offset, spread, _factor_turns(task, term)) if is_own else None
            )
            accesses[term.right.buffer].add(None)
    return {
        buffer: math.prod(access.turns)
        for buffer, (access, *others) in accesses.items()
        if buffer in own and access is not None and not others
    }


class _Access(NamedTuple):
    """The offset of an access and its fixed guards, in the bits of so many threads, and in so many turns."""

    offset: Dim
    guards: frozenset[Dim]
    threads: int
    turns: tuple[int, ...]


def _access(offset: Dim, spread: TaskSpread, turns: Sequence[Symbol]) -> _Access | None:
    digits = {*BITS, *turns}
    if not symbols_of(offset := substitute(offset, spread.places)) <= digits:
        return None
    named = {x: position(new_axis(f"turn{n}", extent(x))) for n, x in enumerate(turns)}
    guards = frozenset(substitute(x, named) for x in spread.guards if symbols_of(x) <= digits)
    return _Access(substitute(offset, named), guards, spread.threads, tuple(most(extent(x)) for x in turns))
