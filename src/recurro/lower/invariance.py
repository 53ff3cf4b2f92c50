"""Finds the outermost loop that a map inside it can be done ahead of, as the packing of fed weights can."""

from collections.abc import Sequence

from recurro.ir.dims import symbols_of
from recurro.lower.kernels import Loop, Map, Step, all_steps, loaded, stored


def loop_to_precede(kernel: Map, beside: Step, steps: Sequence[Step]) -> Loop | None:
    """Among the loops around the step `beside`, the outermost in whose passes `kernel` would do the same.

    A loop over chunks is never chosen, since its passes may have memory of their own.
    """
    dims = (*(axis.high for axis in kernel.axes), *(store.offset for store in kernel.stores))
    used = frozenset().union(*map(symbols_of, dims), *(x.symbols for x in kernel.scalars))
    for loop in (step for step in steps if isinstance(step, Loop) and step.chunk is None):
        if beside not in (inside := list(all_steps([loop]))):
            continue
        loops = (step for step in inside if isinstance(step, Loop))
        changing = {x for each in loops for x in (each.counter, each.measured, *dict(each.sizes))}
        if used.isdisjoint(changing) and set(loaded(kernel)).isdisjoint(stored(loop)):
            return loop
    return None
