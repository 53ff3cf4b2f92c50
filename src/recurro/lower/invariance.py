"""Finds the maps in a loop that can be done once ahead of it, as the packing of fed weights can."""

from collections import Counter
from collections.abc import Iterable, Sequence

from recurro.ir.dims import Symbol, symbols_of
from recurro.lower.kernels import Loop, Map, Step, all_steps, loaded, stored
from recurro.lower.scalar import Buffer


class Changes:
    """The symbols and the buffers that may differ from one pass of a loop to the next."""

    def __init__(self, symbols: Iterable[Symbol | None], buffers: Iterable[Buffer]) -> None:
        self._symbols, self.buffers = set(symbols), set(buffers)

    @classmethod
    def inside(cls, loop: Loop) -> "Changes":
        loops = (step for step in all_steps([loop]) if isinstance(step, Loop))
        return cls(
            (x for each in loops for x in (each.counter, each.measured, *dict(each.sizes))), stored(loop)
        )

    def spare(self, kernel: Map) -> bool:
        """Whether the map would do the same in every pass."""
        dims = (*(axis.high for axis in kernel.axes), *(store.offset for store in kernel.stores))
        used = frozenset().union(*map(symbols_of, dims), *(x.symbols for x in kernel.scalars))
        return used.isdisjoint(self._symbols) and self.buffers.isdisjoint((*loaded(kernel), *stored(kernel)))


def loop_to_precede(kernel: Map, beside: Step, steps: Sequence[Step]) -> Loop | None:
    """Among the loops around the step `beside`, the outermost in whose passes `kernel` would do the same.

    A loop over chunks is never chosen, since its passes may have memory of their own.
    """
    loops = (step for step in steps if isinstance(step, Loop) and step.chunk is None)
    return next((x for x in loops if beside in all_steps([x]) and Changes.inside(x).spare(kernel)), None)


def invariant_first(
    steps: Sequence[Step], counter: Symbol, states: Iterable[Buffer]
) -> tuple[list[Step], list[Step]]:
    """Splits the steps of a pass into the maps that can go ahead of its loop, and the rest."""
    writers = Counter(buffer for step in steps for buffer in stored(step))
    changes = Changes([counter], (*states, *(buffer for buffer, count in writers.items() if count > 1)))
    ahead, rest = list[Step](), list[Step]()
    for step in steps:
        if isinstance(step, Map) and changes.spare(step):
            ahead.append(step)
        else:
            rest.append(step)
            changes.buffers.update(stored(step))
    return ahead, rest
