"""Recognises the fused kernels of a scan's body as the stages of one recurrence.

The body's buffers are row-major. It fits if they can all be read as [group, row, unit] in such a way that
each kernel stays within the group and row that it computes.

A product's matrix is as a rule the same for all the rows of a group, which share it as weights. A matrix that
serves only one vector, as an attention's memory does, may also change with the row, and its sizes with the
call. Such a product becomes a `Fold`.
"""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from recurro.ir.dims import Dim, Shape, Symbol, product, provably_nonnegative, symbols_of, total
from recurro.lower.kernels import Carry, Map, Recurrence, Stage, Step, Store, Write, loaded, relocated, stored
from recurro.lower.offsets import flat, locate, nominal, points, step_along, unravel
from recurro.lower.rewrite.sums import as_fold, dots_of, summed
from recurro.lower.scalar import (
    Buffer,
    Dot,
    Fold,
    Let,
    Load,
    Read,
    Rewriter,
    Scalar,
    Slot,
    extent,
    moving,
    position,
    walk,
)
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.row_order import with_rows_first
from recurro.lower.views import Region, View
from recurro.ops import primitives as p

CONVOLUTION = "it has a convolution"
_PRODUCTS = (p.Matmul, p.Conv)


class Misfit(Exception):
    """The exception that says why a scan does not fit the step form, in words for the author of the cell.

    `sources` numbers the source nodes of the kernel at fault. If only some kinds of primitive can be to blame
    among those, `ops` has them.
    """

    def __init__(self, reason: str, sources: frozenset[int] = frozenset(), *ops: type[p.Primitive]) -> None:
        super().__init__(reason)
        self.sources, self.ops = sources, ops


class _RowsTooWide(Misfit):
    """A misfit that might go away if one more axis of the state were counted as rows."""


@dataclass(frozen=True)
class State:
    """The buffers of one carry. A step reads `current` and fills `following`; after the last, `current` holds
    the result.
    """

    initial: View
    current: Region
    following: Region


def step_form(
    block: Block,
    body: Sequence[Step],
    states: Sequence[State],
    stacks: Sequence[Region],
    time: Symbol,
    reverse: tuple[bool, ...],
    lengths: View | None,
) -> list[Step]:
    """Gives the steps that run `body` at every `time`: the work that needs no state, then the recurrence.

    It raises a `Misfit` if the body does not fit.
    """
    states = [state for state in states if state.initial.size != 0]
    ahead, kernels = _hoisted(body, states, stacks, time)
    if not states:
        return ahead
    inner = {x.buffer: frozenset[int]() for state in states for x in (state.current, state.following)}
    outer = {*inner, *(stack.buffer for stack in stacks)}
    inner |= {buffer: k.sources for k in kernels for buffer in stored(k) if buffer not in outer}
    for kernel in kernels:
        _check_any_rows(kernel, inner, time)
    try:
        return [*ahead, _recurrence(block, kernels, states, inner, time, reverse, lengths)]
    except Misfit as misfit:
        rows = next((size for size in states[0].initial.shape if size != 1), 1)
        turned = with_rows_first(kernels, rows, outer.intersection(inner), outer)
        with contextlib.suppress(Misfit):
            return [*ahead, _recurrence(block, turned, states, inner, time, reverse, lengths)]
        raise misfit from None


def _recurrence(
    block: Block,
    kernels: Sequence[Map],
    states: Sequence[State],
    inner: Mapping[Buffer, frozenset[int]],
    time: Symbol,
    reverse: tuple[bool, ...],
    lengths: View | None,
) -> Recurrence:
    """Tries the ways to read the state as groups and rows, and gives the recurrence of the best that fits."""
    shape = max((state.initial.shape for state in states), key=len)
    batch = frozenset.intersection(*(symbols_of(state.initial.size) for state in states))
    sources = block.sources.union(*(k.sources for k in kernels), *(s.initial.sources for s in states))
    misfits: dict[int, Misfit] = {}
    fits: list[tuple[int, Recurrence]] = []
    for axes, groups, rows in _splits(shape, len(reverse)):
        try:
            frame = _Frame(block, time, block.axis(groups, "g"), block.axis(rows, "r"), inner, batch)
            stages = tuple(stage for kernel in kernels for stage in frame.stages(kernel))
            carries = tuple(map(frame.carry, states))
        except Misfit as misfit:
            misfits[axes] = misfit.with_traceback(None)
            continue
        directions = reverse * (groups // len(reverse))
        ends = None if lengths is None else frame.per_row(lengths)
        found = Recurrence(time, frame.group, frame.row, directions, carries, stages, sources, ends)
        fits.append((nominal(frame.folded + _weights_read(found)), found))
        if frame.folded == 0:
            break
    if not fits:
        raise _most_telling(misfits, shape)
    # With fewer rows and more groups, a row's matrix becomes a group's weights. That is better, unless the
    # groups would then read the same other weights, each for itself.
    return min(reversed(fits), key=lambda fit: fit[0])[1]


def _weights_read(kernel: Recurrence) -> Dim:
    """Gives the number of weights that all the groups read in one step."""
    products = ((stage, term) for stage in kernel.stages for term in stage.products)
    return total(points((kernel.group, stage.unit, *x.axes)) * len(x.weights) for stage, x in products)


def _check_any_rows(kernel: Map, inner: Container[Buffer], time: Symbol) -> None:
    """Raises a Misfit for the gathers and products that fit no choice of rows."""
    scalars = walk(kernel.scalars)
    gathered = {x.symbol for x in scalars if isinstance(x, Let)}
    if any(isinstance(x, Load) and x.buffer in inner and gathered & x.symbols for x in scalars):
        reason = "it reads elements by index (a gather) from a value that depends on the state"
        raise Misfit(reason, kernel.sources, p.Gather)
    for dot in dots_of(kernel):
        if len(dot.axes) > 1 or dot.valid:
            raise Misfit(CONVOLUTION, kernel.sources, p.Conv)
        if any(isinstance(x, Load) and x.buffer in inner for x in walk([dot.weight])):
            fault = "depends on the state"
        elif time in dot.weight.symbols:
            fault = "changes from step to step"
        elif not isinstance(extent(dot.axes[0]), int) and not _serves_one_vector(dot, kernel):
            fault = "has a depth that changes from call to call"
        else:
            continue
        raise Misfit(f"the right-hand matrix of a product {fault}", kernel.sources, *_PRODUCTS)


def _serves_one_vector(dot: Dot, kernel: Map) -> bool:
    """Whether a step uses each element of the product's matrix once, so that nothing is lost in a `Fold`."""
    return dot.weight.symbols.issuperset(kernel.axes)


def _most_telling(misfits: Mapping[int, Misfit], shape: Shape) -> Misfit:
    """Picks one of the misfits, which are keyed by how many leading axes of the state were taken as rows.

    It takes the widest rows that are not too wide. Narrower ones would cut apart what the cell treats as one
    vector, and any product would then seem to mix rows.
    """
    found, too_wide, remark = Misfit("its state may be empty"), 0, ""
    for axes, misfit in sorted(misfits.items()):
        if too_wide and axes == len(shape):
            break
        found = misfit
        if not isinstance(misfit, _RowsTooWide):
            if len(shape) > 2 and axes:
                which = "the first axis" if axes == 1 else f"the first {axes} axes"
                remark = f" (its rows run along {which} of its state {list(shape)})"
            break
        too_wide = axes
    return Misfit(f"{found}{remark}", found.sources, *found.ops)


def _hoisted(
    body: Sequence[Step], states: Sequence[State], stacks: Sequence[Region], time: Symbol
) -> tuple[list[Step], list[Map]]:
    """Separates the kernels that can run for all times at once from those that need the state."""
    recurrent = {region.buffer for state in states for region in (state.current, state.following)}
    kernels = [kernel for kernel in body if isinstance(kernel, Map) and not kernel.ordered]
    for other in (step for step in body if step not in kernels):
        raise Misfit("it writes elements by index (a scatter)", other.sources, p.Scatter)
    staying: set[Map] = set()
    while joining := [
        k for k in kernels if k not in staying and not recurrent.isdisjoint(loaded(k) + stored(k))
    ]:
        staying.update(joining)
        recurrent.update(buffer for kernel in joining for buffer in stored(kernel))
    early = {buffer for k in kernels if k not in staying for buffer in stored(k)} - {s.buffer for s in stacks}
    timed = {buffer: Buffer(buffer.dtype, buffer.size * extent(time)) for buffer in early}
    now = position(time)

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        return (timed[buffer], now * buffer.size + offset) if buffer in timed else (buffer, offset)

    ahead: list[Step] = [
        Map((*moving(time), *k.axes), relocated(k, place).stores, k.sources)
        for k in kernels
        if k not in staying
    ]
    return ahead, [relocated(kernel, place) for kernel in kernels if kernel in staying]


def _splits(shape: Shape, directions: int) -> Iterator[tuple[int, int, Dim]]:
    """Yields the ways to read the leading axes of a state as groups and rows, with the most rows first.

    Each is three numbers: of those axes, of groups and of rows.
    """
    ends = [*reversed(range(len(shape))), len(shape)]
    for end in ends:
        for start in range(end + 1) if directions == 1 else range(1, min(end, 1) + 1):
            groups, rows = product(shape[:start]), product(shape[start:end])
            if isinstance(groups, int) and provably_nonnegative(rows - 1):
                yield end, groups, rows


class _Frame:
    """Rewrites a body in terms of one choice of groups and rows.

    `inner` has the buffers that become slots. With each come the source nodes that compute it, or none for a
    state. `batch` has the symbols in the sizes of all the states, which must be left to the rows.
    """

    def __init__(
        self,
        block: Block,
        time: Symbol,
        group: Symbol,
        row: Symbol,
        inner: Mapping[Buffer, frozenset[int]],
        batch: frozenset[Symbol],
    ) -> None:
        self.group, self.row = group, row
        #: The elements of all the matrices whose products have become folds.
        self.folded: Dim = 0
        self._block, self._time, self._batch = block, time, batch
        self._line = flat((group, row))
        self._slots = {b: Slot(b.dtype, self._width(b.size, sources)) for b, sources in inner.items()}

    def stages(self, kernel: Map) -> Iterator[Stage]:
        """Yields the kernel's stage. If it has both weights and folded products, those come before it."""
        unit, offset = self._unit(points(kernel.axes), kernel.sources)

        def read(scalar: Scalar) -> Scalar:
            if isinstance(scalar, Load) and scalar.buffer in self._slots:
                return Read(self._slots[scalar.buffer], self._within(scalar, kernel))
            return scalar

        rewrite = Rewriter(locate(offset, kernel.axes), read)
        stores = tuple(store.rewritten(rewrite) for store in kernel.stores)
        dots = dots_of(kernel)
        lone = (rewrite(dot) for dot in dots if _serves_one_vector(dot, kernel))
        folds = {x: as_fold(x) for x in lone if isinstance(x, Dot) and not self._has_weights(x, unit)}
        if folds:
            self.folded += total(points((*kernel.axes, *dot.axes)) for dot in folds)
            given = dict[Scalar, Scalar](folds.items())
            for dot, fold in folds.items() if len(folds) < len(dots) else ():
                slot = Slot(fold.dtype, extent(unit))
                given[dot] = Read(slot, position(unit))
                yield Stage(unit, (), (Write(slot, position(unit), fold),), ())
            stores = tuple(store.rewritten(Rewriter(given=given)) for store in stores)
        products, stores = summed(stores, [self._time, self.row])
        if products and not isinstance(extent(unit), int):
            reason = "the right-hand matrix of a product has a width that changes from call to call"
            raise Misfit(reason, kernel.sources, *_PRODUCTS)
        for term in products:
            if unit in term.operand.symbols:
                reason = "a product treats several parts of each row, such as heads, as separate vectors"
                raise _RowsTooWide(reason, kernel.sources, *_PRODUCTS)
            if any(self.row in weight.symbols for weight in term.weights.values()):
                reason = (
                    "a product's matrix serves only some of the rows, and the number of rows is not fixed"
                )
                raise Misfit(reason, kernel.sources, *_PRODUCTS)
        writes = (
            Write(self._slots[s.buffer], self._within(s, kernel), s.value)
            for s in stores
            if s.buffer in self._slots
        )
        yield Stage(unit, products, tuple(writes), tuple(s for s in stores if s.buffer not in self._slots))

    def carry(self, state: State) -> Carry:
        current, following = self._slots[state.current.buffer], self._slots[state.following.buffer]
        unit, offset = self._unit(state.initial.size, frozenset())
        final = Store(state.current.buffer, offset, Read(current, position(unit)))
        return Carry(
            current, following, unit, state.initial.at(unravel(offset, state.initial.shape)), (final,)
        )

    def per_row(self, view: View) -> Scalar | None:
        """Gives the element of `view` that applies to the whole row being computed, if there is one."""
        share = points((self.group, self.row)) // view.size
        if share * view.size != points((self.group, self.row)):
            return None
        return view.at(unravel(self._line // share, view.shape))

    def _has_weights(self, dot: Dot, unit: Symbol) -> bool:
        """Whether all rows multiply one vector each by the same matrix, whose sizes are fixed."""
        is_fixed = isinstance(points((unit, *dot.axes)), int)
        return is_fixed and self.row not in dot.weight.symbols and unit not in dot.operand.symbols

    def _unit(self, size: Dim, sources: frozenset[int]) -> tuple[Symbol, Dim]:
        unit = self._block.axis(self._width(size, sources), "u")
        return unit, self._line * extent(unit) + position(unit)

    def _width(self, size: Dim, sources: frozenset[int]) -> Dim:
        """Gives the number of elements in each row of a value that `sources` compute, or without any, of a
        state.
        """
        lines = points((self.group, self.row))
        width, what = size // lines, "a value" if sources else "a state"
        if width * lines != size:
            example = "a sum across rows" if sources else "a counter"
            raise Misfit(f"it has {what} that does not belong to one row, such as {example}", sources)
        if not self._batch.isdisjoint(symbols_of(width)) or not provably_nonnegative(width - 1):
            reason = f"it has {what} whose size in each row changes from call to call"
            raise (Misfit if sources else _RowsTooWide)(reason, sources)
        return width

    def _within(self, access: Load | Store, kernel: Map) -> Dim:
        """Gives the offset of an access within the row that is being computed."""
        width = self._slots[access.buffer].width
        unit = access.offset - self._line * width
        if symbols_of(unit).isdisjoint((self.group, self.row)):
            return unit
        folds = (x for x in walk(kernel.scalars) if isinstance(x, Fold | Dot))
        if any(abs(step_along(unit, axis)) >= nominal(width) for fold in folds for axis in fold.axes):
            raise Misfit("it sums or reduces across rows", kernel.sources, p.Reduce, p.ArgReduce, *_PRODUCTS)
        raise Misfit("it moves values between rows, or puts another axis before the rows", kernel.sources)
