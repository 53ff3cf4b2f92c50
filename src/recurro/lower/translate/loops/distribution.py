"""Loop distribution: parts a scan's body into bodies that each take all their steps before the next begins.

A cell may mix its heads or channels before a state's cycle or after it, as a projection does, or in a small
cycle of its own, as a convolution's cache does. Without that work, those axes are independent.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from recurro.ir.dims import Dim, Symbol, symbols_of
from recurro.lower.kernels import Map, Store, accesses_of, loaded, relocated, stored
from recurro.lower.offsets import nominal
from recurro.lower.rewrite.sums import dots_of, has_sums
from recurro.lower.scalar import Buffer, Dot, Load, extent, moving, new_axis, position
from recurro.lower.translate.loops.independence import Body, crossing
from recurro.lower.translate.loops.step_form import State
from recurro.lower.translate.loops.step_products import changes

#: A matrix state is at least so many times as large as the values that it takes and gives.
_SPREAD = 4
#: The kernels of three parts, in their order.
_Thirds: TypeAlias = tuple[set[Map], set[Map], set[Map]]


@dataclass(frozen=True)
class Part:
    """Some kernels of a body, not yet fused, with the states that they carry and the stacks they fill."""

    kernels: Sequence[Map]
    states: Sequence[State]
    stacks: Collection[Buffer]


def mixes_rows(whole: Part, rank: int) -> bool:
    """Whether what follows from the states crosses their first `rank` axes."""
    flow, currents = _Flow(whole), [state.current for state in whole.states]
    kernels = tuple(filter(flow.recurrent.__contains__, whole.kernels))
    inner = {*(x.buffer for x in currents), *(x for kernel in kernels for x in stored(kernel))}
    body = Body(kernels, {x: x.size for x in inner.difference(whole.stacks)})
    return any(crossing(body, current, rank) for current in currents[:1])


def distributed(whole: Part, time: Symbol, *, is_beside: bool = False) -> list[Part]:
    """The parts in their order. As a rule there is only the whole.

    What `is_beside` a larger cycle also loses the products that lie on none of its own.
    """
    flow = _Flow(whole)
    thirds = (
        flow.around_matrix() or flow.before_mixing(time) or (flow.around_product() if is_beside else None)
    )
    if thirds is None:
        return [whole]
    early, middle, late = _with_stacks(whole, thirds, time)
    parts = [*distributed(early, time, is_beside=True), middle, *distributed(late, time, is_beside=True)]
    return [part for part in parts if part.kernels]


class _Flow:
    """Says which kernels need which others, in the same step or in a later one."""

    def __init__(self, part: Part) -> None:
        self._part, carried = part, {x.following.buffer: x.current.buffer for x in part.states}
        self._loads = {kernel: {*loaded(kernel)} for kernel in part.kernels}
        self._stores = {
            kernel: {y for x in stored(kernel) for y in (x, carried.get(x, x))} for kernel in part.kernels
        }
        self._carrying = {x for x in part.kernels if not carried.keys().isdisjoint(self._stores[x])}
        #: The kernels that depend on a state, or set one.
        self.recurrent = self._after(self._carrying)

    def around_matrix(self) -> _Thirds | None:
        """What the largest state needs, the work on values of its size, and the rest, if it is a matrix."""
        main = max(self._part.states, key=lambda state: nominal(state.initial.size), default=None)
        if main is None or not main.is_matrix:
            return None
        size, kernels = nominal(main.initial.size), self._part.kernels
        own = {buffer for stores in self._stores.values() for buffer in stores}
        large = {x: {y for y in self._touched(x) if y in own and nominal(y.size) >= size} for x in kernels}
        cycle, known = {x for x in kernels if main.following.buffer in self._stores[x]}, set[Map]()
        stateless = set(kernels) - self.recurrent
        cycle.update(x for x in stateless if large[x] and not dots_of(x))
        while cycle != known:
            known = cycle
            cycle = self._closure(known, large.__getitem__, large.__getitem__)
            cycle = self._before(cycle) & self._after(cycle)
        early = self._before(cycle) - cycle
        late = set(kernels) - cycle - early
        passed = (x for a, b in ((early, cycle), (cycle, late)) for x in self._passed(a, b))
        if not any(map(has_sums, cycle)) or any(_SPREAD * nominal(x.size) > size for x in passed):
            return None
        if early.isdisjoint(self._carrying) and not any(map(dots_of, early)):
            early, cycle = set(), cycle | early
        if late.isdisjoint(self._carrying) and not any(map(has_sums, late)):
            late, cycle = set(), cycle | late
        return (early, cycle, late) if early or late else None

    def before_mixing(self, time: Symbol) -> _Thirds | None:
        """Nothing, the cycles, and the sums that follow them, if their heads have weights that rows share."""
        own = {buffer for stores in self._stores.values() for buffer in stores}
        needed = self._before(self._carrying)

        def has_heads(dot: Dot, kernel: Map) -> bool:
            outer = dot.operand.symbols.intersection(kernel.axes)
            is_shared = bool(outer & dot.weight.symbols) and not outer <= dot.weight.symbols
            return is_shared and not changes(dot.weight, own, time)

        late = self._after(filter(has_sums, self.recurrent - needed))
        if not (late and any(has_heads(dot, x) for x in needed for dot in dots_of(x))):
            return None
        cycles = set(self._part.kernels) - late
        traffic = max(_largest_step(x, time, stores=x in late) for x in self._part.kernels)
        is_small = all(nominal(x.size) <= _SPREAD * traffic for x in self._passed(cycles, late))
        return (set(), cycles, late) if is_small else None

    def around_product(self) -> _Thirds | None:
        """What the first product off the cycles needs, that product, and the rest, if there are states."""
        for kernel in filter(dots_of, self._part.kernels) if self._carrying else ():
            early = self._before([kernel]) - {kernel}
            if early.isdisjoint(self._after([kernel])) and kernel not in self._carrying:
                return early, {kernel}, set(self._part.kernels) - early - {kernel}
        return None

    def _before(self, kernels: Iterable[Map]) -> set[Map]:
        return self._closure(kernels, self._touched, self._stores.__getitem__)

    def _after(self, kernels: Iterable[Map]) -> set[Map]:
        return self._closure(kernels, self._stores.__getitem__, self._touched)

    def _touched(self, kernel: Map) -> set[Buffer]:
        return self._loads[kernel] | self._stores[kernel]

    def _passed(self, producers: Iterable[Map], consumers: Iterable[Map]) -> set[Buffer]:
        return {x for k in producers for x in self._stores[k]} & {
            x for k in consumers for x in self._loads[k]
        }

    def _closure(
        self, first: Iterable[Map], gives: Callable[[Map], set[Buffer]], takes: Callable[[Map], set[Buffer]]
    ) -> set[Map]:
        """The `first` kernels, and each that `takes` a buffer which one of these `gives`."""
        found, buffers = set[Map](), set[Buffer]()
        joining = list(first)
        while joining:
            found.update(joining)
            buffers.update(*map(gives, joining))
            joining = [x for x in self._part.kernels if x not in found and not buffers.isdisjoint(takes(x))]
        return found


def _largest_step(kernel: Map, time: Symbol, *, stores: bool) -> int:
    """The elements in a step of the largest sequence that it loads, or with `stores`, loads or stores."""
    timed = (
        x for x in accesses_of(kernel) if time in symbols_of(x.offset) and (stores or isinstance(x, Load))
    )
    return max((nominal(x.buffer.size) // nominal(extent(time)) for x in timed), default=0)


def _with_stacks(whole: Part, groups: Sequence[Collection[Map]], time: Symbol) -> list[Part]:
    """Makes a part of each group of kernels. It stacks the values that later ones load."""
    parts, stacks = [], dict[Buffer, Buffer]()

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        return (
            (stacks[buffer], position(time) * buffer.size + offset) if buffer in stacks else (buffer, offset)
        )

    for n, group in enumerate(groups):
        kernels = [relocated(x, place) for x in whole.kernels if x in group]
        written = {buffer for kernel in kernels for buffer in stored(kernel)}
        states = [state for state in whole.states if state.following.buffer in written]
        written.update(state.current.buffer for state in states)
        later = (x for x in whole.kernels if any(x in other for other in groups[n + 1 :]))
        for buffer in dict.fromkeys(y for x in later for y in loaded(x) if y in written):
            stacks[buffer] = Buffer(buffer.dtype, buffer.size * extent(time))
            element = position(axis := new_axis("copied", buffer.size))
            kernels.append(Map(moving(axis), (Store(*place(buffer, element), Load(buffer, element)),)))
        parts.append(Part(kernels, states, {*whole.stacks, *stacks.values()}))
    return parts
