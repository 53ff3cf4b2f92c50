"""Recognises the fused kernels of a scan's body as the stages of one recurrence.

The body's buffers are row-major. It fits if they can all be read as [group, row, unit] in such a way that
each kernel stays within the group and row that it computes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from recurro.ir.dims import Dim, Symbol, product, provably_nonnegative, symbols_of
from recurro.lower.kernels import Carry, Map, Recurrence, Stage, Step, Store, Write, loaded, relocated, stored
from recurro.lower.offsets import locate, points, ravel, unravel
from recurro.lower.rewrite.sums import summed
from recurro.lower.scalar import (
    Buffer,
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
from recurro.lower.views import Region, View


class Misfit(Exception):
    """Why a scan is not in the step form."""


@dataclass(frozen=True)
class State:
    """A carry. A step reads `current` and fills `following`; after the last, `current` holds the result."""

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
    """The steps that run `body` at every `time`: the work that needs no state, then the recurrence."""
    states = [state for state in states if state.initial.size != 0]
    ahead, kernels = _hoisted(body, states, stacks, time)
    if not states:
        return ahead
    inner = {buffer for kernel in kernels for buffer in stored(kernel)} - {stack.buffer for stack in stacks}
    inner |= {state.current.buffer for state in states}
    misfits = []
    for groups, rows in _splits(states, len(reverse)):
        try:
            frame = _Frame(block, time, block.axis(groups, "g"), block.axis(rows, "r"), inner)
            stages, carries = tuple(map(frame.stage, kernels)), tuple(map(frame.carry, states))
        except Misfit as misfit:
            misfits.append(misfit)
            continue
        sources = block.sources.union(*(k.sources for k in kernels), *(s.initial.sources for s in states))
        directions = reverse * (groups // len(reverse))
        ends = None if lengths is None else frame.per_row(lengths)
        return [*ahead, Recurrence(time, frame.group, frame.row, directions, carries, stages, sources, ends)]
    raise misfits[0] if misfits else Misfit("it may have no rows")


def _hoisted(
    body: Sequence[Step], states: Sequence[State], stacks: Sequence[Region], time: Symbol
) -> tuple[list[Step], list[Map]]:
    """Parts the kernels that can be done for all times at once from those that need the state."""
    recurrent = {region.buffer for state in states for region in (state.current, state.following)}
    kernels = [kernel for kernel in body if isinstance(kernel, Map) and not kernel.ordered]
    if len(kernels) < len(body):
        raise Misfit("its body scatters")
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


def _splits(states: Sequence[State], directions: int) -> Iterator[tuple[int, Dim]]:
    """The numbers of groups and rows that the leading axes of a carry offer, the most rows first."""
    shape = max((state.initial.shape for state in states), key=len)
    ends = [*reversed(range(len(shape))), len(shape)]
    for end in ends:
        for start in range(end + 1) if directions == 1 else range(1, min(end, 1) + 1):
            groups, rows = product(shape[:start]), product(shape[start:end])
            if isinstance(groups, int) and provably_nonnegative(rows - 1):
                yield groups, rows


class _Frame:
    """Rewrites a body in terms of one choice of groups and rows."""

    def __init__(self, block: Block, time: Symbol, group: Symbol, row: Symbol, inner: set[Buffer]) -> None:
        self.group, self.row = group, row
        self._block, self._time = block, time
        self._line = ravel((position(group), position(row)), (extent(group), extent(row)))
        self._slots: Mapping[Buffer, Slot] = {b: Slot(b.dtype, self._width(b.size)) for b in inner}

    def stage(self, kernel: Map) -> Stage:
        unit, flat = self._unit(points(kernel.axes))
        rewrite = Rewriter(locate(flat, kernel.axes), self._read)
        products, stores = summed(
            [store.rewritten(rewrite) for store in kernel.stores], [self._time, self.row]
        )
        for term in products:
            if len(term.axes) > 1 or term.valid:
                raise Misfit("its body has a convolution")
            if not isinstance(extent(term.axes[0]), int):
                raise Misfit("a product in its body has a depth that changes from call to call")
            if unit in term.operand.symbols or any(
                isinstance(x, Read) or not x.symbols.isdisjoint((self._time, self.row))
                for x in walk(term.weights.values())
            ):
                raise Misfit("a product in its body has weights that change with the row or the step")
        gathered = {x.symbol for x in walk(s.value for s in stores) if isinstance(x, Let)}
        if any(isinstance(x, Read) and gathered & x.symbols for x in walk(s.value for s in stores)):
            raise Misfit("its body gathers from the state")
        writes = (
            Write(self._slots[s.buffer], self._within(s.buffer, s.offset), s.value)
            for s in stores
            if s.buffer in self._slots
        )
        return Stage(unit, products, tuple(writes), tuple(s for s in stores if s.buffer not in self._slots))

    def carry(self, state: State) -> Carry:
        current, following = self._slots[state.current.buffer], self._slots[state.following.buffer]
        unit, flat = self._unit(state.initial.size)
        final = Store(state.current.buffer, flat, Read(current, position(unit)))
        return Carry(current, following, unit, state.initial.at(unravel(flat, state.initial.shape)), (final,))

    def per_row(self, view: View) -> Scalar | None:
        """The element of `view` that covers the whole row, if one does."""
        share = points((self.group, self.row)) // view.size
        if share * view.size != points((self.group, self.row)):
            return None
        return view.at(unravel(self._line // share, view.shape))

    def _unit(self, size: Dim) -> tuple[Symbol, Dim]:
        unit = self._block.axis(self._width(size), "u")
        return unit, self._line * extent(unit) + position(unit)

    def _width(self, size: Dim) -> int:
        lines = points((self.group, self.row))
        width = size // lines
        if not isinstance(width, int) or width * lines != size:
            raise Misfit("its body has a value that is not of one fixed width for each row")
        return width

    def _read(self, scalar: Scalar) -> Scalar:
        if isinstance(scalar, Load) and scalar.buffer in self._slots:
            return Read(self._slots[scalar.buffer], self._within(scalar.buffer, scalar.offset))
        return scalar

    def _within(self, buffer: Buffer, offset: Dim) -> Dim:
        unit = offset - self._line * self._slots[buffer].width
        if not symbols_of(unit).isdisjoint((self.group, self.row)):
            raise Misfit("its body mixes rows")
        return unit
