"""Recognises the fused kernels of a scan's body as the stages of one recurrence.

The independent axes of the state become groups and rows, wherever they stand. A product's matrix is as a rule
the same for all the rows of a group, which share it as weights. Any other product becomes a `Fold`: one with
an attention's memory, with a matrix state, or with a small matrix that changes from step to step.
"""

import itertools
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, replace

from recurro.ir.dims import Dim, Symbol, provably_nonnegative, symbols_of, total
from recurro.lower.kernels import Carry, Map, Recurrence, Stage, Step, Store, Write, stored
from recurro.lower.offsets import Index, locate, nominal, points, unravel
from recurro.lower.rewrite.sums import as_fold, dots_of, summed
from recurro.lower.scalar import (
    Buffer,
    Dot,
    Let,
    Load,
    Position,
    Read,
    Rewriter,
    Scalar,
    Slot,
    extent,
    position,
    walk,
)
from recurro.lower.translate.block import Block, axes_of
from recurro.lower.translate.loops.independence import Body, crossing
from recurro.lower.translate.loops.misfit import CONVOLUTION, MOVES, PRODUCTS, Misfit
from recurro.lower.translate.loops.off_cycle import hoisted
from recurro.lower.translate.loops.row_choice import RowChoice
from recurro.lower.translate.loops.step_products import changes
from recurro.lower.views import Region, View
from recurro.ops import primitives as p

#: A product of two matrices becomes a fold up to this many multiply-adds. A larger one needs real tiles.
_LARGEST_FOLD = 1 << 19


@dataclass(frozen=True)
class State:
    """The buffers of one carry. A step reads `current` and fills `following`; after the last, `current` holds
    the result.
    """

    initial: View
    current: Region
    following: Region

    @property
    def is_matrix(self) -> bool:
        """Whether it has more than a vector for each entry of its first axis."""
        return len(self.initial.shape) > 2


@dataclass(frozen=True)
class Course:
    """How a scan goes through its steps. The rows of a packed one are added later, so it has only groups."""

    time: Symbol
    reverse: tuple[bool, ...]
    lengths: View | None
    is_packed: bool


def step_form(
    block: Block, maps: Sequence[Map], states: Sequence[State], stacks: Collection[Buffer], course: Course
) -> list[Step]:
    """Gives the steps that run a body at every time: the recurrence, and the work before and after it.

    It raises a `Misfit` if the body does not fit.
    """
    states = [state for state in states if state.initial.size != 0]
    pairs = [(x.current.buffer, x.following.buffer) for x in states]
    carried = [buffer for pair in pairs for buffer in pair]
    ahead, kernels = hoisted(maps, carried, stacks, course.time, has_matrix=any(x.is_matrix for x in states))
    if not states:
        return [*ahead]
    if not all(provably_nonnegative(state.initial.size - 1) for state in states):
        raise Misfit("its state may be empty")
    inner = (*carried, *(x for kernel in kernels for x in stored(kernel) if x not in stacks))
    for kernel in kernels:
        _check_any_rows(kernel, inner)
    main = max(states, key=lambda state: (len(state.initial.shape), nominal(state.initial.size)))
    ends = (_ends(block, state) for state in (main, *(x for x in states if x is not main)))
    whole = Body((*ends, *kernels), {buffer: buffer.size for buffer in inner})
    has_directions = len(course.reverse) > 1
    leading = main.initial.shape[:-1][
        : max(1 + has_directions, len(course.lengths.shape) if course.lengths else 0)
    ]
    choice = RowChoice(pairs, course.time, block.options.row_sizes)
    body, after = choice.in_rows(whole, max(sum(size != 1 for size in leading), has_directions))
    if after and course.lengths and crossing(whole, main.current, len(course.lengths.shape)):
        course = replace(course, lengths=None)  # A row that has ended still has its partial sums.
    form = _Form(block, body, states, course, _Batch(whole, main, has_directions))
    return [*ahead, form.recurrence(block.sources.union(*(x.sources for x in whole.kernels))), *after]


def _ends(block: Block, state: State) -> Map:
    """A kernel that stands for the two ends of a carry, so that axes are followed through them too.

    It stores each element's first value, and its place in the whole state.
    """
    index = block.index(state.initial.shape)
    offset = state.current.offset(index)
    first = Store(state.current.buffer, offset, state.initial.at(index))
    return Map(axes_of(index), (first, Store(state.following.buffer, offset, Position(offset))))


def _check_any_rows(kernel: Map, inner: Container[Buffer]) -> None:
    """Raises a Misfit for the gathers and products that fit no choice of rows."""
    scalars = walk(kernel.scalars)
    gathered = {x.symbol for x in scalars if isinstance(x, Let)}
    if any(isinstance(x, Load) and x.buffer in inner and gathered & x.symbols for x in scalars):
        reason = "it reads elements by index (a gather) from a value that depends on the state"
        raise Misfit(reason, kernel.sources, p.Gather)
    if any(len(dot.axes) > 1 or dot.valid for dot in dots_of(kernel)):
        raise Misfit(CONVOLUTION, kernel.sources, p.Conv)


@dataclass(frozen=True)
class _Batch:
    """The first axes of a state, which its author takes for rows: any directions, and the one after them."""

    body: Body
    state: State
    has_directions: bool

    def check(self) -> None:
        """Raises the Misfit that says why one of them is not independent, if so."""
        if found := crossing(self.body, self.state.current, 1 + self.has_directions):
            raise Misfit(str(found), found.sources, *found.ops)


class _Form:
    """Makes a recurrence of the body of one row. The body's first kernels are the `_ends` of the `states`."""

    def __init__(
        self, block: Block, body: Body, states: Sequence[State], course: Course, batch: _Batch
    ) -> None:
        self._block, self._body, self._course, self._batch = block, body, course, batch
        ends = {kernel.stores[0].buffer: kernel for kernel in body.kernels[: len(states)]}
        self._ends, self._kernels = [(x, ends[x.current.buffer]) for x in states], body.kernels[len(states) :]
        self._slots = {buffer: Slot(buffer.dtype, width) for buffer, width in body.widths.items()}

    def recurrence(self, sources: frozenset[int]) -> Recurrence:
        block, course = self._block, self._course
        self._check_widths()
        grouped = self._grouped()
        others = [axis for axis in self._body.axes if axis not in grouped]
        group, row = block.axis(points(grouped), "g"), block.axis(points(others), "r")
        places = locate(position(group), grouped) | locate(position(row), others)
        stages = tuple(stage for x in self._kernels for stage in self._stages(x, grouped, places, row))
        carries = tuple(self._carry(ends, places) for _, ends in self._ends)
        repeats = nominal(extent(group)) // len(course.reverse)
        reverse = tuple(direction for direction in course.reverse for _ in range(repeats))
        lengths = self._lengths()
        sources = sources.union(*(state.initial.sources for state, _ in self._ends))
        return Recurrence(
            course.time, group, row, reverse, carries, stages, sources, lengths and Rewriter(places)(lengths)
        )

    def _check_widths(self) -> None:
        """The symbols in the sizes of all the states must be left to the rows."""
        batch = frozenset.intersection(*(symbols_of(state.initial.size) for state, _ in self._ends))
        for kernel in self._body.kernels:
            for width in (points(kernel.axes), *(self._body.widths.get(x, 1) for x in stored(kernel))):
                if not batch.isdisjoint(symbols_of(width)) or not provably_nonnegative(width - 1):
                    self._batch.check()
                    what = "a value" if kernel in self._kernels else "a state"
                    reason = f"it has {what} whose size in each row changes from call to call"
                    raise Misfit(reason, kernel.sources)

    def _grouped(self) -> list[Symbol]:
        """Chooses the axes that become groups, with that of the directions first.

        With more groups, a row's matrix becomes a group's weights. That is better, unless the groups would
        then read the same other weights, each for itself.
        """
        axes, dots = self._body.axes, [(x, dot) for x in self._kernels for dot in dots_of(x)]
        needed = axes if self._course.is_packed else axes[: len(self._course.reverse) > 1]
        firsts = {self._index(state, ends)[:1] for state, ends in self._ends}
        if len(self._course.reverse) > 1 and not (axes and firsts == {(axes[0].dim,)}):
            self._batch.check()
            raise Misfit(MOVES)
        if not isinstance(points(needed), int):
            raise Misfit("it has a state whose size in each row changes from call to call")
        weighted = (x for x in axes if any(x in dot.weight.symbols for _, dot in dots))
        free = [x for x in weighted if x not in needed and isinstance(extent(x), int)]
        options = [[*needed, *more] for n in range(len(free) + 1) for more in itertools.combinations(free, n)]

        def cost(grouped: Sequence[Symbol]) -> tuple[int, int]:
            """The elements of matrices that a step reads, and the number of folds."""
            folded = [not self._has_weights(dot, kernel, grouped) for kernel, dot in dots]
            lines = (axes if is_folded else grouped for is_folded in folded)
            read = (points((*own, *x.axes, *dot.axes)) for own, (x, dot) in zip(lines, dots, strict=True))
            return nominal(total(read)), sum(folded)

        return min(options, key=cost) if free else options[0]

    def _has_weights(self, dot: Dot, kernel: Map, grouped: Sequence[Symbol]) -> bool:
        """Whether all the rows of a group multiply one vector each by the same matrix of fixed sizes."""
        return (
            isinstance(points((*kernel.axes, *dot.axes)), int)
            and not changes(dot.weight, self._slots, self._course.time)
            and all(axis in grouped for axis in self._body.axes if axis in dot.weight.symbols)
            and dot.operand.symbols.isdisjoint(kernel.axes)
        )

    def _check_fold(self, dot: Dot, kernel: Map) -> None:
        """Raises a Misfit if a product without weights would lose too much as a fold."""
        axes, (operand, weight) = self._body.axes, map(self._symbols, (dot.operand, dot.weight))
        if weight.issuperset((*axes, *kernel.axes)):
            return
        if dot.convolves:
            raise Misfit(CONVOLUTION, kernel.sources, p.Conv)
        work = points((*(axis for axis in axes if axis not in operand & weight), *kernel.axes, *dot.axes))
        changing = [changes(x, self._slots, self._course.time) for x in (dot.operand, dot.weight)]
        if not changing[1]:
            self._batch.check()
        if not isinstance(own := points((*kernel.axes, *dot.axes)), int):
            reason = "several rows or queries share a matrix whose sizes change from call to call"
        elif all(changing):
            reason = "it multiplies two large matrices that both change from step to step"
        elif changing[1] or not dot.operand.symbols.isdisjoint(kernel.axes):
            reason, work = "a large product takes several vectors of each row, which the cell then mixes", own
        else:
            reason = "a large matrix serves only some of the rows, and the number of rows is not fixed"
        if not isinstance(work, int) or work > _LARGEST_FOLD:
            raise Misfit(reason, kernel.sources, *PRODUCTS)

    def _symbols(self, factor: Scalar) -> frozenset[Symbol]:
        """A slot differs from row to row, though its offsets do not say so."""
        is_own = any(isinstance(x, Load) and x.buffer in self._slots for x in walk([factor]))
        return factor.symbols.union(self._body.axes if is_own else ())

    def _stages(
        self, kernel: Map, grouped: Sequence[Symbol], places: dict[Symbol, Dim], row: Symbol
    ) -> Iterator[Stage]:
        """Yields the kernel's stage. If it has both weights and folded products, those come before it."""
        unit = self._block.axis(points(kernel.axes), "u")

        def read(x: Scalar) -> Scalar:
            if isinstance(x, Load) and x.buffer in self._slots:
                return Read(self._slots[x.buffer], x.offset)
            return x

        rewrite = Rewriter(places | locate(position(unit), kernel.axes), read)
        stores = tuple(store.rewritten(rewrite) for store in kernel.stores)
        dots, given = dots_of(kernel), dict[Scalar, Scalar]()
        folded = [dot for dot in dots if not self._has_weights(dot, kernel, grouped)]
        for dot in folded:
            self._check_fold(dot, kernel)
            given[rewrite(dot)] = fold = rewrite(as_fold(dot))
            if len(folded) < len(dots):
                slot = Slot(fold.dtype, extent(unit))
                given[rewrite(dot)] = Read(slot, position(unit))
                yield Stage(unit, (), (Write(slot, position(unit), fold),), ())
        if given:
            stores = tuple(store.rewritten(Rewriter(given=given)) for store in stores)
        products, stores = summed(stores, [self._course.time, row])
        writes = (Write(self._slots[s.buffer], s.offset, s.value) for s in stores if s.buffer in self._slots)
        yield Stage(unit, products, tuple(writes), tuple(s for s in stores if s.buffer not in self._slots))

    def _carry(self, ends: Map, places: dict[Symbol, Dim]) -> Carry:
        unit, (first, last) = self._block.axis(points(ends.axes), "u"), ends.stores
        current, rewrite = self._slots[first.buffer], Rewriter(places | locate(position(unit), ends.axes))
        final = Store(first.buffer, rewrite.index(_place(ends)), Read(current, position(unit)))
        return Carry(current, self._slots[last.buffer], unit, rewrite(first.value), (final,))

    def _lengths(self) -> Scalar | None:
        """The length that applies to the whole row being computed, if there is one."""
        if (view := self._course.lengths) is None:
            return None
        length, *others = {view.at(self._index(state, ends)[: len(view.shape)]) for state, ends in self._ends}
        if others or any(not length.symbols.isdisjoint(ends.axes) for _, ends in self._ends):
            return None
        own = [x for x in walk([length]) if isinstance(x, Load)]
        loads = (x for kernel in self._kernels for x in walk(kernel.scalars) if isinstance(x, Load))
        return None if any(x.buffer is y.buffer and x not in own for x in loads for y in own) else length

    @staticmethod
    def _index(state: State, ends: Map) -> Index:
        return unravel(_place(ends), state.initial.shape)


def _place(ends: Map) -> Dim:
    """Where an element of a row's carry lies in the whole state."""
    place = ends.stores[1].value
    assert isinstance(place, Position)
    return place.index
